"""The adaptor between a model's attention step and the ordinary attention kernels."""

import numpy as np
import pytest

from graph_support import check, normal
from sparsenn._model import ops

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("length", [5, 150])
def test_samples_of_their_own_lengths(length, is_causal, rng):
    kept = np.ones((4, length), bool)  # whole, empty, with gaps, and padded on the left
    kept[1] = False
    kept[2, 1::3] = False
    kept[3, : length // 2] = False
    starts = np.concatenate([[0], kept.sum(1).cumsum()])
    positions = np.nonzero(kept)[1].copy()
    attention = ops.Attention(0.2, is_causal=is_causal, fill=-1e9, padded_length=length)

    def build(graph, query, key, value, starts, positions, allowed, addend):
        tokens = {"starts": starts, "positions": positions}
        plain = graph.add(attention, query, key, value, **tokens)
        return plain, graph.add(attention, query, key, value, allowed=allowed, addend=addend, **tokens)

    allowed = rng.random((4, 1, 1, length)) < 0.8
    allowed[np.arange(4), 0, 0, kept.argmax(1)] = True  # under the fill alone, float32 would round the scores away
    operands = [normal(rng, 1, 4, len(positions), 20), *normal(rng, 2, 1, 2, len(positions), 20)]
    check(build, *operands, starts, positions, allowed, normal(rng, 4, length, length))


@pytest.mark.parametrize(("queries", "keys", "width"), [(2, 4200, 16), (9, 4200, 3), (3, 5, 600), (10, 5, 600)])
def test_very_many_keys_and_very_wide_heads(queries, keys, width, rng):
    def build(graph, query, key, value):
        return graph.add(ops.Attention(width**-0.5), query, key, value)

    check(build, normal(rng, 1, 2, queries, width), *normal(rng, 2, 1, 2, keys, width))
