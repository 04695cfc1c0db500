"""Plain float64 versions of every op, written from the manual and sharing no code with the library.

Each takes dense arrays. A backward takes `dy` and then the forward's arguments.
"""

import itertools
import math

import numpy as np

WORD = 2**64


def relu(x):
    return np.where(x <= 0, 0, x)


def relu_backward(dy, x):
    return np.where(x <= 0, 0, dy)


def keep_mask(positions, p, seed, offset=0):
    """The frozen definition of dropout's mask, as in docs/design.md."""
    origin = (seed + 0x9E3779B97F4A7C15) % WORD
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        origin = (origin ^ origin >> 33) * multiplier % WORD
    origin ^= origin >> 33
    counter = np.atleast_1d(positions).astype(np.uint64) + np.uint64((origin + offset) % WORD)
    key = ((counter >> 32) + 1) * 0x9E3779B97F4A7C15
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9
    key = (key ^ key >> 27) * 0x94D049BB133111EB
    key ^= key >> 31
    bits = counter.astype(np.uint32) + key.astype(np.uint32)
    bits = (bits ^ bits >> 17) * 0xED5AD4BB
    bits = ((bits ^ bits >> 11) + (key >> 32).astype(np.uint32)) * 0xAC4C1B51
    bits = (bits ^ bits >> 15) * 0x31848BAB
    return (bits >> 8 >= math.ceil(p * 2**24)).reshape(np.shape(positions))


def dropout(x, p=0.5, training=True, seed=None, offset=0):
    if not training or p == 0:
        return x.copy()
    kept = keep_mask(np.arange(x.size).reshape(x.shape), p, seed, offset)
    return np.where(kept, x / (1 - p) if p < 1 else 0, 0)


def dropout_backward(dy, x, **options):
    return dropout(dy, **options)


def softmax(x, axis=-1):
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    weights = np.exp(x - np.where(peak == -np.inf, 0, peak))
    total = weights.sum(axis, keepdims=True)
    return weights / np.where(total == 0, 1, total)


def sparse_softmax(x, axis=-1):
    """The nonzeros stand for the stored entries."""
    return np.where(x != 0, softmax(np.where(x != 0, x, -np.inf), axis), 0)


def softmax_gradient(dy, y, axis=-1):
    dy = np.where(y == 0, 0, dy)
    return np.where(y == 0, 0, y * (dy - (dy * y).sum(axis, keepdims=True)))


def softmax_backward(dy, x, axis=-1):
    return softmax_gradient(dy, softmax(x, axis), axis)


def sparse_softmax_backward(dy, x, axis=-1):
    return softmax_gradient(dy, sparse_softmax(x, axis), axis)


def pool_windows(size, kernel, stride, padding, dilation, ceil_mode):
    """The cells of each window along one axis."""
    before, after = padding
    extent = (kernel - 1) * dilation + 1
    count = (math.ceil if ceil_mode else math.floor)((size + before + after - extent) / stride) + 1
    if ceil_mode and (count - 1) * stride >= size + before:
        count -= 1
    starts = [window * stride - before for window in range(count)]
    return [[cell for cell in range(start, start + extent, dilation) if 0 <= cell < size] for start in starts]


def _pool(axes, x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, input_shape=None):
    """(planes, cells) values, (planes, windows) winners, and the result's shape."""
    shape = input_shape or x.shape
    kernel, stride, padding, dilation = (
        (value,) * axes if isinstance(value, int) else value
        for value in (kernel_size, stride or kernel_size, padding, dilation)
    )
    padding = [(pad, pad) if isinstance(pad, int) else pad for pad in padding]
    along = [
        pool_windows(*axis, ceil_mode) for axis in zip(shape[-axes:], kernel, stride, padding, dilation, strict=True)
    ]
    planes = x.reshape(math.prod(shape[:-axes]), math.prod(shape[-axes:]))
    numbers, winners = np.arange(planes.shape[1]).reshape(shape[-axes:]), []
    for window in itertools.product(*along):
        cells = numbers[np.ix_(*window)].ravel()
        winners.append(cells[planes[:, cells].argmax(axis=1)])  # argmax takes the first maximum, or first NaN
    pooled = (*shape[:-axes], *map(len, along))
    if input_shape:
        split = next(at for at in range(1, len(shape)) if math.prod(shape[:at]) == len(x))
        pooled = (
            (len(x), math.prod(pooled[split:]))
            if split <= len(shape) - axes
            else (math.prod(pooled[:split]), math.prod(pooled[split:]))
        )
    return planes, np.stack(winners, axis=1), pooled


def max_pool(axes, x, **options):
    planes, winners, shape = _pool(axes, x, **options)
    return np.take_along_axis(planes, winners, axis=1).reshape(shape)


def max_pool_indices(axes, x, **options):
    _, winners, shape = _pool(axes, x, **options)
    return winners.reshape(shape)


def max_pool_backward(axes, dy, x, **options):
    planes, winners, _ = _pool(axes, x, **options)
    dx = np.zeros(planes.shape)
    np.add.at(dx, (np.arange(len(planes))[:, None], winners), dy.reshape(winners.shape))
    return dx.reshape(x.shape)


def _attention(
    query,
    key,
    value,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    window=None,
    query_offset=0,
    seed=None,
):
    if enable_gqa:
        key, value = (np.repeat(x, query.shape[-3] // x.shape[-3], axis=-3) for x in (key, value))
    batch = np.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    query, key, value = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (query, key, value))
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
    scores = query @ key.swapaxes(-1, -2) * scale
    ahead = np.arange(key.shape[-2]) - np.arange(query.shape[-2])[:, None] - np.asarray(query_offset)[..., None, None]
    allowed = np.ones(scores.shape, bool)
    left, right = window or (None, None)
    if is_causal:
        allowed &= ahead <= 0
    if left is not None:
        allowed &= ahead >= -left
    if right is not None:
        allowed &= ahead <= right
    if attn_mask is not None:
        attn_mask = attn_mask.toarray() if hasattr(attn_mask, "toarray") else np.asarray(attn_mask)
        allowed &= attn_mask if attn_mask.dtype == bool else attn_mask != -np.inf
        scores = scores if attn_mask.dtype == bool else scores + attn_mask
    scores = np.where(allowed, scores, -np.inf)
    factors = dropout(np.ones(scores.shape), dropout_p, seed=seed)
    return query, key, value, scale, scores, factors


def attention(query, key, value, **options):
    _, _, value, _, scores, factors = _attention(query, key, value, **options)
    return softmax(scores) * factors @ value


def attention_lse(query, key, value, **options):
    return np.logaddexp.reduce(_attention(query, key, value, **options)[4], axis=-1, initial=-np.inf)


def _summed_to(gradient, shape):
    gradient = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    for axis, size in enumerate(shape):
        if gradient.shape[axis] != size:
            gradient = gradient.reshape(*shape[:axis], size, -1, *gradient.shape[axis + 1 :]).sum(axis + 1)
    return gradient


def attention_backward(dy, query, key, value, **options):
    q, k, v, scale, scores, factors = _attention(query, key, value, **options)
    weights = softmax(scores)
    dscores = softmax_gradient(dy @ v.swapaxes(-1, -2) * factors, weights) * scale
    gradients = dscores @ k, dscores.swapaxes(-1, -2) @ q, (weights * factors).swapaxes(-1, -2) @ dy
    return tuple(_summed_to(gradient, x.shape) for gradient, x in zip(gradients, (query, key, value), strict=True))


def linear(x, weight, bias=0):
    return x @ weight.T + bias


def linear_backward(dy, x, weight, bias=0):
    rows = math.prod(x.shape[:-1])
    flat = dy.reshape(rows, len(weight))
    return dy @ weight, flat.T @ x.reshape(rows, x.shape[-1]), flat.sum(axis=0)
