"""The onnx package's own cases: of each operator that we translate, of control flow, and of quantisation."""

import importlib
import pkgutil
import warnings

import numpy as np
import pytest
from onnx_support import onnx, session_of

from sparsenn.onnx._nodes import CONTROL_FLOW
from sparsenn.onnx._operators import TRANSLATORS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*onnx.reference")]
QUANTISED = ("QuantizeLinear", "DequantizeLinear", "MatMulInteger", "ConvInteger", "QLinearConv", "QLinearMatMul")
LEFT_OUT = (
    "test_training_dropout",  # random
    "test_scan_sum",  # at opset 8, which is refused
    # It counts what `ceil_mode` reads past the padding. The package's other cases don't, nor does ONNX Runtime.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)
IN_NUMPY = ("LSTM", "GRU", "RNN", "OneHot", "SequenceInsert")
# Optional has cases only within If's.
OPERATORS = sorted({*TRANSLATORS, *CONTROL_FLOW, *QUANTISED, *IN_NUMPY} - {"Optional"})


def _plain(name):
    return name.replace("_", "").lower()


@pytest.fixture(scope="module")
def cases():
    """Importing an operator's module makes its cases."""
    package = importlib.import_module("onnx.backend.test.case.node")
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(package.__path__):
            if _plain(module.name) in {_plain(operator) for operator in OPERATORS} | {
                "batchnorm",
                "instancenorm",
                "rangeop",
            }:
                importlib.import_module(f"{package.__name__}.{module.name}")
    return [case for case in package._NodeTestCases if "expanded" not in case.name]


def as_fed(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_close(found, expected, case):
    if isinstance(expected, list):
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(ours, as_fed(theirs), case)
    elif expected is None or expected.dtype.kind in "biuOU":
        np.testing.assert_array_equal(found, expected, case.name, strict=True)
    else:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), case.name
        # The expected values were themselves summed in float32, so those near 0 have only the others' accuracy.
        atol = max(case.atol, 1e-6 * np.abs(np.nan_to_num(expected.astype(float), posinf=0, neginf=0)).max(initial=0))
        np.testing.assert_allclose(found.astype(float), expected.astype(float), case.rtol, atol, err_msg=case.name)


def with_weights(model, feed):
    """Return the model with all its inputs but the first made into initializers, as real files have them."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(feed[name]), name) for name in list(feed)[1:])
    del copy.graph.input[1:]
    return copy


def check_case(case):
    ((inputs, outputs),) = case.data_sets
    feed = {declared.name: as_fed(value) for declared, value in zip(case.model.graph.input, inputs, strict=True)}
    assert_close(session_of(case.model).run(None, feed), list(outputs), case)
    if len(feed) > 1 and all(each.type.HasField("tensor_type") for each in case.model.graph.input):
        first = dict([next(iter(feed.items()))])
        assert_close(session_of(with_weights(case.model, feed)).run(None, first), list(outputs), case)


@pytest.mark.parametrize("operator", OPERATORS)
def test_backend_cases(cases, operator):
    chosen = [case for case in cases if case.model.graph.node[-1].op_type == operator]
    assert chosen
    for case in chosen:
        if not case.name.startswith(LEFT_OUT):
            check_case(case)
