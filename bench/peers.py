"""The other libraries' calls, and the limits that the hardware sets."""

from functools import lru_cache

import numpy as np
import onnx
import torch

import engines
import sparsenn
from sparsenn._runtime.threads import for_ranges

# Shared by the copies of a row, since each session has threads of its own that spin.
onnx_session = lru_cache(maxsize=2)(engines.onnx_session)


def onnx_op(op_type, *examples, constants=(), **attributes):
    """A function that runs one ONNX node on arrays like the examples, with as many threads as we have.

    `constants` are the node's last inputs. They are part of the model, so ONNX Runtime packs them ahead of time.
    """
    names = [f"input{number}" for number in range(len(examples))]
    types = [onnx.helper.np_dtype_to_tensor_dtype(example.dtype) for example in examples]
    stored = [onnx.numpy_helper.from_array(array, f"constant{number}") for number, array in enumerate(constants)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names + [each.name for each in stored], ["output"], **attributes)],
        op_type,
        [
            onnx.helper.make_tensor_value_info(*spec, example.shape)
            for *spec, example in zip(names, types, examples, strict=True)
        ],
        [onnx.helper.make_tensor_value_info("output", types[0], None)],
        stored,
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 23)], ir_version=10)
    session = onnx_session(model.SerializeToString(), sparsenn.get_num_threads())
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def torch_step(function, dy, *arrays):
    """Forward and backward. The call returns the gradients."""
    leaves, upstream = [torch.from_numpy(array).requires_grad_() for array in arrays], torch.from_numpy(dy)
    return lambda: torch.autograd.grad(function(*leaves), leaves, upstream)


def in_torch_layouts(make_call, *arrays):
    """PyTorch as a peer in each of its layouts. `make_call` is given arrays of a channels-first shape."""
    peers = {"PyTorch": make_call(*map(np.ascontiguousarray, arrays))}
    if arrays[0].ndim in (4, 5):
        last = [np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1) for array in arrays]
        peers["PyTorch, channels last"] = make_call(*last)
    return peers


def torch_call(function, *arrays):
    tensors = list(map(torch.from_numpy, arrays))
    return lambda: function(*tensors)


def threaded_copy(nbytes):
    """Reads and writes `nbytes` in all, into memory that is already allocated."""
    source = np.ones(nbytes // 8, np.float32)
    target = source.copy()
    return lambda: for_ranges(lambda start, stop: np.copyto(target[start:stop], source[start:stop]), len(source), 2e-4)


def best_product(flops):
    """As many operations as square float32 matrix products, in NumPy's BLAS."""
    side = round((flops / 2) ** (1 / 3))
    a = np.ones((side, side), np.float32)
    b, out = a.copy(), a.copy()
    return lambda: np.matmul(a, b, out=out)
