"""The other libraries' calls, and the limits that the hardware sets."""

import numpy as np
import onnx
import onnxruntime
import torch

import sparsenn
from sparsenn._runtime.threads import for_ranges


def onnx_op(op_type, *examples, **attributes):
    """A function that runs one ONNX node on arrays like the examples, with as many threads as we have."""
    names = [f"input{number}" for number in range(len(examples))]
    types = [onnx.helper.np_dtype_to_tensor_dtype(example.dtype) for example in examples]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names, ["output"], **attributes)],
        op_type,
        [
            onnx.helper.make_tensor_value_info(*spec, example.shape)
            for *spec, example in zip(names, types, examples, strict=True)
        ],
        [onnx.helper.make_tensor_value_info("output", types[0], None)],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 23)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = sparsenn.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def torch_step(function, dy, *arrays):
    """Forward and backward. The call returns the gradients."""
    leaves, upstream = [torch.from_numpy(array).requires_grad_() for array in arrays], torch.from_numpy(dy)
    return lambda: torch.autograd.grad(function(*leaves), leaves, upstream)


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
