"""A PyTorch module or an ONNX file in the engines, each in its best form: float32, static shapes, every optimisation.

Import ONNX Runtime and OpenVINO only through this module, which keeps both from reporting to their makers.
"""

import hashlib
import inspect
import os
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import onnx
import platformdirs
import torch
from torch.utils._pytree import tree_leaves

from sparsenn_kernels.lang import target

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = None  # the converter sends an event when imported; `openvino` does without it

import onnxruntime  # noqa: E402
import openvino  # noqa: E402

EXPORTS = platformdirs.user_cache_path("sparsenn", appauthor=False) / "onnx"  # safe to delete


def tensors_of(output):
    """Those in a model's result, in the order that the engines return them."""
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]


def relative_error(found, expected):
    """Over all the arrays at once, since in a whole model a pool's tie or a ReLU at 0 may fall either way."""
    found, expected = ([torch.as_tensor(part).detach() for part in side] for side in (found, expected))
    assert [part.shape for part in found] == [part.shape for part in expected]
    found, expected = (torch.cat([part.flatten().double() for part in side]) for side in (found, expected))
    return float((found - expected).norm() / expected.norm())


def assert_close_overall(found, expected):
    error = relative_error(found, expected)
    assert error <= 1e-3, f"the relative error is {error:.2g}"


class _Flat(torch.nn.Module):
    """Takes and returns only tensors, by position. The last inputs are the module's `keywords`."""

    def __init__(self, module, keywords):
        super().__init__()
        self.module, self.keywords, self.training = module, keywords, False

    def forward(self, *inputs):
        count = len(inputs) - len(self.keywords)
        return tensors_of(self.module(*inputs[:count], **dict(zip(self.keywords, inputs[count:], strict=True))))


def _fingerprint(flat, inputs):
    versions = [version(name) for name in ("torch", "onnxscript", "transformers")]
    settings = [getattr(each, "config", None) for each in (flat.module, *flat.module.children())]
    described = (flat, flat.keywords, settings, versions, [(each.shape, each.dtype) for each in inputs])
    digest = hashlib.sha256(repr(described).encode())
    for kind in dict.fromkeys(type(each) for each in flat.module.modules()):
        digest.update(inspect.getsource(kind.forward).encode())
    for tensor in (*flat.parameters(), *flat.buffers()):
        digest.update(tensor.detach().contiguous().numpy())
    return digest.hexdigest()[:24]


def _exported(flat, inputs, names):
    path = EXPORTS / f"{type(flat.module).__name__}-{_fingerprint(flat, inputs)}.onnx"
    if not path.exists():
        EXPORTS.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}.partial")
        program = torch.onnx.export(flat, inputs, input_names=names, dynamo=True, verbose=False)
        unfinished.write_bytes(program.model_proto.SerializeToString())
        unfinished.replace(path)
    return str(path)


def onnx_session(model, threads):
    """`model` is a file's name, or its bytes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _in_onnx_runtime(path, names, threads, shapes=None):
    session = onnx_session(path, threads)
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def _in_openvino(path, names, threads, shapes=None):
    """`shapes` fixes the inputs' free sizes, which makes OpenVINO faster."""
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # or it takes bfloat16 where the CPU has it
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or two virtual CPUs on one core would get one thread
    }
    core = openvino.Core()
    source = core.read_model(path)
    if shapes:
        source.reshape({name: list(shape) for name, shape in zip(names, shapes, strict=True)})
    model = core.compile_model(source, "CPU", settings)
    assert model.get_property("INFERENCE_NUM_THREADS") == threads
    request = model.create_infer_request()
    return lambda *arrays: request.infer(dict(zip(names, arrays, strict=True)), share_inputs=True).to_tuple()


ENGINES = {"ONNX Runtime": _in_onnx_runtime, "OpenVINO": _in_openvino}


def export(module, *inputs):
    """The name of a file that holds `module`, for inputs like these, which are named "input0" and so on."""
    with torch.no_grad():
        return _exported(_Flat(module.eval(), ()), inputs, [f"input{number}" for number in range(len(inputs))])


def in_dynamic_int8(path, names, threads):
    """ONNX Runtime on a copy of the file whose matrix products are quantised, with a scale for each output.

    On x86 without VNNI the weights get 7 bits, as its manual advises, or the sums would saturate.
    """
    from onnxruntime.quantization import quantize_dynamic

    features = target.cpu()[2]
    has_seven_bits = "+sse2" in features and "+avx512vnni" not in features and "+avxvnni" not in features
    digest = hashlib.sha256(Path(path).read_bytes() + version("onnxruntime").encode()).hexdigest()[:24]
    quantised = EXPORTS / f"int{8 - has_seven_bits}-{digest}.onnx"
    if not quantised.exists():
        EXPORTS.mkdir(parents=True, exist_ok=True)
        model = onnx.load(path)
        del model.graph.value_info[:]  # the quantiser transposes weights, and then trips over their declared shapes
        unfinished = quantised.with_suffix(f".{os.getpid()}.partial")
        quantize_dynamic(model, unfinished, ["MatMul"], per_channel=True, reduce_range=has_seven_bits)
        unfinished.replace(quantised)
    return _in_onnx_runtime(str(quantised), names, threads)


def as_functions(module, *args, **kwargs):
    """By engine, a function from NumPy arrays like these tensors, by position, to the `tensors_of` the result.

    Each has as many threads as PyTorch, and has given the module's own answer.
    """
    assert not module.training, "the engines only infer, so call .eval() first"
    flat, inputs = _Flat(module, tuple(kwargs)), (*args, *kwargs.values())
    names = [f"input{number}" for number in range(len(inputs))]
    with torch.no_grad():
        path, expected = _exported(flat, inputs, names), flat(*inputs)
    functions = {name: load(path, names, torch.get_num_threads()) for name, load in ENGINES.items()}
    for function in functions.values():
        for _ in range(2):  # ONNX Runtime plans its memory in the first call, and allocates it in the second
            assert_close_overall(function(*[each.numpy() for each in inputs]), expected)
    return functions


def as_int8_function(module, *args, **kwargs):
    """The same as one of `as_functions`, in ONNX Runtime's dynamic int8. Its answer isn't checked."""
    inputs = (*args, *kwargs.values())
    names = [f"input{number}" for number in range(len(inputs))]
    with torch.no_grad():
        path = _exported(_Flat(module, tuple(kwargs)), inputs, names)
    return in_dynamic_int8(path, names, torch.get_num_threads())


def as_peers(module, *args, **kwargs):
    """By engine, a call with no arguments that does what `module(*args, **kwargs)` does."""
    arrays = [each.contiguous().numpy() for each in (*args, *kwargs.values())]
    return {name: partial(function, *arrays) for name, function in as_functions(module, *args, **kwargs).items()}
