"""The geometry that pools and convolutions share."""

import itertools

import pytest

from reference.pool import pool_windows
from sparsenn._ops.windows import Stepping, steppings, tensor_of


def test_window_counts():
    for size, kernel, stride, before, after, dilation, ceil_mode in itertools.product(
        range(1, 7), range(1, 5), range(1, 5), range(3), range(8), (1, 3), (False, True)
    ):
        options = (kernel, stride, (before, after), dilation, ceil_mode)
        assert max(Stepping(*options).windows(size), 0) == len(pool_windows(size, *options))


@pytest.mark.parametrize(("padding", "pads"), [("same", (2, 2)), ("causal", (4, 0)), ("valid", (0, 0))])
def test_named_paddings(padding, pads):
    (step,) = steppings(1, 3, 2, padding, 2, allow_causal=True)
    assert step.pads(7) == pads
    assert step.over(7) == Stepping(3, 2, pads, 2, False).over(7)


def test_what_only_some_callers_allow():
    with pytest.raises(ValueError, match="'valid' or 'same', got 'causal'"):
        steppings(1, 3, 1, "causal", 1)
    (step,) = steppings(1, 2, 1, 3, 1)
    assert step.over(4, allow_only_padding=True).windows == 9
    with pytest.raises(ValueError, match="wholly in the padding"):
        step.over(4)


@pytest.mark.parametrize(
    ("shape", "input_shape", "channels_last", "result"),
    [
        ((2, 3, 4, 5), None, False, (2, 7, 1, 2)),
        ((4, 5, 3), None, True, (1, 2, 7)),
        ((2, 60), (-1, 3, 4, 5), False, (2, 14)),
        ((1, 60), (3, 4, 5), False, (1, 14)),
        ((2, 60), (2, 4, 5, 3), True, (2, 14)),
        ((40, 3), (-1, 4, 5, 3), True, (4, 7)),
    ],
)
def test_a_result_keeps_the_layout_and_the_split(shape, input_shape, channels_last, result):
    tensor = tensor_of(shape, input_shape, 2, channels_last, is_per_channel=False)
    assert (tensor.spatial, tensor.channels) == ((4, 5), 3)
    assert tensor.resized((1, 2), 7).array_shape == result


def test_only_a_pool_splits_anywhere():
    assert tensor_of((6, 20), (2, 3, 4, 5), 2, False, is_per_channel=True).split == 2
    with pytest.raises(ValueError, match="a row for each sample"):
        tensor_of((6, 20), (2, 3, 4, 5), 2, False, is_per_channel=False)
    with pytest.raises(ValueError, match=r"must be \(N, H, W, C\) or \(H, W, C\)"):
        tensor_of((4, 5), (4, 5), 2, True, is_per_channel=True)


def test_symbolic_sizes_add_no_guard():
    shapes = pytest.importorskip("torch.fx.experimental.symbolic_shapes")
    size = shapes.ShapeEnv().create_unbacked_symint()  # a branch on it would raise
    tensor = tensor_of((size, 3, size, size), None, 2, False, is_per_channel=True)
    for padding, ceil_mode in itertools.product((1, "same"), (False, True)):
        steps = steppings(2, 3, 2, padding, 1, ceil_mode)
        rows = tensor.resized([step.windows(size) for step in steps]).array_shape[2]
        assert rows.node.expr.subs(size.node.expr, 10) == steps[0].over(10).windows
