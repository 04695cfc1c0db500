"""Attention."""

import math

import numpy as np
import scipy.sparse as sp
from hypothesis import strategies as st

import sparsenn
from reference import attention as reference

from . import Op, edges, seeds


def _draw_mask(draw, shape):
    kind = draw(st.sampled_from(["none", "csr", "coo", "bool", "float32", "float64"]))
    rng, density = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from([0.02, 0.5, 0.98]))
    if kind in ("none", "csr"):
        return None if kind == "none" else sp.csr_array(rng.random(shape[-2:]) < density)
    if kind == "coo":
        return sp.coo_array(
            rng.random([size if draw(st.booleans()) else 1 for size in shape[:-2]] + [*shape[-2:]]) < density
        )
    shape = [size if draw(st.integers(0, 2)) else 1 for size in shape[draw(st.integers(0, len(shape) - 1)) :]]
    allowed = rng.random(shape) < density
    return allowed if kind == "bool" else np.where(allowed, rng.standard_normal(shape), -np.inf).astype(kind)


def _draw_attention(draw):
    queries, keys = draw(edges), draw(st.one_of(edges, st.just(400)))
    width, value_width = draw(edges), draw(edges)
    batches = draw(
        st.sampled_from(
            [
                [(), (), ()],
                [(2, 2), (2, 2), (2, 2)],
                [(2, 3), (1, 3), (3,)],
                [(1,), (2, 1), (1, 2)],
                [(2, 4), (2, 2), (2, 2)],
                [(6,), (2,), (3,)],
            ]
        )
    )
    grouped = batches[0][-1:] in ((4,), (6,))
    batch = batches[0] if grouped else np.broadcast_shapes(*batches)
    reach = st.one_of(st.none(), st.integers(0, 70))
    offset = draw(st.integers(-20, 70))
    if draw(st.booleans()):
        offset = offset + 5 * np.arange(math.prod(batches[0])).reshape(batches[0])
    options = {
        "attn_mask": _draw_mask(draw, (*batch, queries, keys)),
        "dropout_p": draw(st.sampled_from([0.0, 0.3])),
        "is_causal": draw(st.booleans()),
        "scale": draw(st.sampled_from([None, -0.1])),
        "enable_gqa": grouped,
        "window": draw(st.one_of(st.none(), st.tuples(reach, reach))),
        "query_offset": offset,
        "seed": draw(seeds),
        "softcap": draw(st.sampled_from([None, None, 1.5])),
    }
    if getattr(mask := options["attn_mask"], "format", None) == "csr" and draw(st.booleans()):
        options["edge_bias"] = np.random.default_rng(0).standard_normal((*batch[draw(st.integers(0, 2)) :], mask.nnz))
    matrices = ((queries, width), (keys, width), (keys, value_width))
    return {
        name: (*own, *matrix) for name, own, matrix in zip(("query", "key", "value"), batches, matrices, strict=True)
    }, options


OPS = [
    Op(
        sparsenn.scaled_dot_product_attention,
        sparsenn.scaled_dot_product_attention_backward,
        reference.attention,
        reference.attention_backward,
        _draw_attention,
        ({"query": (18, 6), "key": (12, 6), "value": (12, 4)}, {"is_causal": True, "dropout_p": 0.25, "seed": 7}),
        saved=("query", "key", "value"),
    ),
]
