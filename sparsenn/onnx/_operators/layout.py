"""Operators that rearrange, cut or join tensors, and those that make one from sizes."""

import numpy as np

from ..._model.graph import Node
from ..._model.ops import Concat, Expand, Reshape, Slice, Transpose
from ..._model.sizes import Size, product
from ..._model.types import FLOAT32, INT64
from .._known import MOST_KNOWN_ITEMS
from .call import Call, Untranslatable, normalised_axes, normalised_axis, translates

_LONGEST_STEP = 1 << 31  # of a slice. A longer one would overflow the strides


@translates("Shape", takes_any_number=True)
def _shape(call: Call) -> Node:
    sizes = call.x.shape[call.attribute("start", 0) : call.attribute("end")]
    return call.known.add_sizes(sizes, INT64, (len(sizes),))


@translates("Size", takes_any_number=True)
def _size(call: Call) -> Node:
    return call.known.add_sizes([product(call.x.shape)], INT64, ())


@translates("Reshape", takes_any_number=True)
def _reshape(call: Call) -> Node:
    x = call.x
    shape = call.sizes(1)
    free_axes = []
    for axis, size in enumerate(shape):
        # A size that equals the input's needs no guard, even if it is 0.
        if x.shape[axis : axis + 1] == (size,) or call.guards.is_less(0, size):
            continue
        if call.guards.is_equal(size, -1):
            free_axes.append(axis)
            shape[axis] = 1
        elif call.guards.is_equal(size, 0) and not call.attribute("allowzero"):
            shape[axis] = x.shape[normalised_axis(axis, x.rank)]
    if len(free_axes) > 1 or (free_axes and call.guards.is_equal(product(shape), 0)):
        raise ValueError("the size for its -1 is ambiguous")
    for axis in free_axes:
        shape[axis] = product(x.shape) // product(shape)
    return call.add(Reshape(tuple(shape)), x)


@translates("Flatten", takes_any_number=True)
def _flatten(call: Call) -> Node:
    x = call.x
    axis = call.attribute("axis", 1)
    if axis != x.rank:
        axis = normalised_axis(axis, x.rank)
    return call.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@translates("Squeeze", takes_any_number=True)
def _squeeze(call: Call) -> Node:
    x = call.x
    given = call.integers(1, "axes")
    if given is None:
        given = [axis for axis, size in enumerate(x.shape) if call.guards.is_equal(size, 1)]
    axes = normalised_axes(given, x.rank)
    for axis in axes:
        call.guards.equal(x.shape[axis], 1, "the size of a squeezed axis and 1")
    return call.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@translates("Unsqueeze", takes_any_number=True)
def _unsqueeze(call: Call) -> Node:
    shape = list(call.x.shape)
    axes = call.integers(1, "axes") or []
    for axis in sorted(normalised_axes(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return call.reshape(call.x, shape)


@translates("Transpose", takes_any_number=True)
def _transpose(call: Call) -> Node:
    return call.add(Transpose(tuple(call.attribute("perm", reversed(range(call.x.rank))))), call.x)


@translates("Expand", takes_any_number=True)
def _expand(call: Call) -> Node:
    return call.add(Expand(call.guards.broadcast([call.x.shape, tuple(call.sizes(1))])), call.x)


@translates("ConstantOfShape", takes_any_number=True)
def _constant_of_shape(call: Call) -> Node:
    value = call.attribute("value", np.zeros(1, FLOAT32))
    return call.add(Expand(tuple(call.sizes(0))), call.graph.add_constant(value.reshape(())))


@translates("Tile", takes_any_number=True)
def _tile(call: Call) -> Node:
    if len(call.sizes(1)) != call.x.rank:
        raise ValueError(f"it needs a count for each of {call.x.rank} axes, got {len(call.sizes(1))}")
    pairs = list(zip(call.sizes(1), call.x.shape, strict=True))
    # (1, size0, 1, size1, ...) is expanded to (count0, size0, count1, size1, ...).
    spaced = call.reshape(call.x, [each for _, size in pairs for each in (1, size)])
    repeated = call.add(Expand(tuple([each for pair in pairs for each in pair])), spaced)
    return call.reshape(repeated, [count * size for count, size in pairs])


@translates("Range")
def _range(call: Call) -> Node:
    dtype = call.x.dtype
    if dtype.kind != "i":
        raise Untranslatable
    start = call.scalar(0, None)
    step = call.guards.specialise(call.scalar(2, None))
    length = call.guards.maximum(-((start - call.scalar(1, None)) // step), 0)
    if isinstance(length, int) and length <= MOST_KNOWN_ITEMS:
        return call.known.add_sizes([start + step * position for position in range(length)], dtype, (length,))
    return call.in_numpy(
        lambda first, count: np.arange(first, first + step * count, step, dtype=dtype),
        dtype=dtype,
        shape=(length,),
        sizes=(start, length),
    )


@translates("Concat", takes_any_number=True)
def _concat(call: Call) -> Node:
    return call.add(Concat(normalised_axis(call.attribute("axis"), call.x.rank)), *call.given)


def _clamped(call: Call, position: Size, length: Size, lowest: Size, highest: Size) -> Size:
    if call.guards.is_less(position, 0):
        position = position + length
    return call.guards.minimum(call.guards.maximum(position, lowest), highest)


def _sliced(call: Call, x: Node, axis: int, start: Size, stop: Size, step: int) -> Node:
    length = x.shape[axis]
    if step > 0:
        start = _clamped(call, start, length, 0, length)
        stop = _clamped(call, stop, length, 0, length)
    else:
        start = _clamped(call, start, length, 0, length - 1)
        stop = _clamped(call, stop, length, -1, length - 1)
    count = call.guards.maximum(-((start - stop) // step), 0)
    if abs(step) > _LONGEST_STEP and call.guards.is_at_most(count, 1):
        step = 1
    return call.add(Slice(axis, start, count, step), x)


@translates("Slice", takes_any_number=True)
def _slice(call: Call) -> Node:
    y = call.x
    starts = call.sizes(1)
    stops = call.sizes(2)
    axes = normalised_axes(call.integers(3) or range(len(starts)), y.rank)
    steps = call.integers(4) or [1] * len(starts)
    if not len(starts) == len(stops) == len(axes) == len(steps) or 0 in steps:
        raise ValueError("it needs a start, an end and a step other than 0 for each axis")
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        y = _sliced(call, y, axis, start, stop, step)
    return y


@translates("Split", takes_any_number=True)
def _split(call: Call) -> list[Node]:
    axis = normalised_axis(call.attribute("axis", 0), call.x.rank)
    total = call.x.shape[axis]
    count = len(call.node.outputs)
    lengths = call.items(1, "split")
    if not lengths:
        each = (total + count - 1) // count
        lengths = [*[each] * (count - 1), total - each * (count - 1)]
    call.guards.equal(len(lengths), count, "the numbers of its parts and its outputs")
    call.guards.equal(sum(lengths), total, "the lengths of its parts and its axis")
    return [call.add(Slice(axis, sum(lengths[:part]), lengths[part]), call.x) for part in range(count)]


@translates("DepthToSpace", takes_any_number=True)
def _depth_to_space(call: Call) -> Node:
    block = call.attribute("blocksize")
    batch, depth, height, width = call.x.shape
    channels = depth // (block * block)
    if call.attribute("mode", "DCR") == "DCR":
        y = call.transpose(call.reshape(call.x, (batch, block, block, channels, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        y = call.transpose(call.reshape(call.x, (batch, channels, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    return call.reshape(y, (batch, channels, height * block, width * block))
