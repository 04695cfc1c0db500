"""Dropout on the weights: target = source * (0 or the scale). The two may be the same.

`counter` is that of the first weight. Nearly always all the draws share one hash key, and fill vectors.
"""

from typing import Any

from ..lang.memory import cast, lanes_of, load, load_like, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import select
from ..random_bits import Dropout, counter_at, counter_lanes, draws_left, is_kept, key_of
from ..routines import routine
from .problem import BLOCK, Floats, Words


@primitive
def _factor(dropout: Dropout, counter: Any, like: Pointer) -> Any:
    return select(is_kept(counter, key_of(counter), dropout.threshold), cast(like, dropout.scale), 0)


@routine
def drop_tile(
    dropout: Dropout, counter: int, row_length: int, keys: int, queries: int, source: Floats, target: Floats
) -> None:
    """Apply dropout to a tile of keys × queries."""
    if draws_left(counter) < (queries - 1) * row_length + keys:
        for key in range(keys):
            for query in range(queries):
                factor = _factor(dropout, counter_at(counter, query, row_length, key), source)
                target[key * BLOCK + query] = source[key * BLOCK + query] * factor
        return
    hash_key = key_of(counter)
    scale = splat(source, dropout.scale, 2)
    for column in range(0, queries, lanes_of(source, 2)):
        counters = counter_lanes(scale, counter_at(counter, column, row_length, 0), row_length)
        for at in range(column, keys * BLOCK, BLOCK):
            store(target + at, load(source + at, 2) * select(is_kept(counters, hash_key, dropout.threshold), scale, 0))
            counters += 1


@routine
def drop_list(dropout: Dropout, counter: int, keys: Words, count: int, source: Floats, target: Floats) -> None:
    """Apply dropout to one query's listed keys. Here `counter` is that of key 0."""
    first = counter_at(counter, 0, 0, keys[0])
    if draws_left(first) <= keys[count - 1] - keys[0]:
        for at in range(count):
            target[at] = source[at] * _factor(dropout, counter_at(counter, 0, 0, keys[at]), source)
        return
    hash_key = key_of(first)
    scale = splat(source, dropout.scale)
    for at in range(0, count, lanes_of(source)):
        is_drawn = is_kept(load_like(scale, keys + at) + counter, hash_key, dropout.threshold)
        store(target + at, load(source + at) * select(is_drawn, scale, 0))
