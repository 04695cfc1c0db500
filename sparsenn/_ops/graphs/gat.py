"""GAT's score of each node and head, `(x * attention).sum(-1)`, without the array of products.

`x` is (nodes, heads, channels), `attention` is (1, heads, channels), and all operands are of one float type.
"""

import numpy as np

from sparsenn_kernels.graphs import node_scores as kernels
from sparsenn_kernels.picked_rows import RUN

from ..._runtime.threads import run_kernel
from ..._storage.convert import SECONDS_PER_BYTE, to_dense
from ..._storage.operands import FLOAT64
from ..._storage.sparse import Array


def node_scores(x: Array, attention: Array) -> Array:
    """Return the scores, (nodes, heads)."""
    num_nodes, heads, channels = x.shape
    y = np.empty((num_nodes, heads), x.dtype)
    arguments = (to_dense(x, x.dtype), to_dense(attention, x.dtype), y, heads, channels)
    run_kernel(kernels.score_nodes, arguments, num_nodes, x.nbytes * SECONDS_PER_BYTE)
    return y


def node_scores_dx(dy: Array, attention: Array) -> Array:
    num_nodes = len(dy)
    _, heads, channels = attention.shape
    dx = np.empty((num_nodes, heads, channels), dy.dtype)
    arguments = (to_dense(dy, dy.dtype), to_dense(attention, dy.dtype), dx, heads, channels)
    run_kernel(kernels.node_scores_dx, arguments, num_nodes, dx.nbytes * SECONDS_PER_BYTE)
    return dx


@np.errstate(all="ignore")
def node_scores_dattention(dy: Array, x: Array) -> Array:
    num_nodes, heads, channels = x.shape
    runs = -(-num_nodes // RUN)
    totals = np.empty((runs, heads, channels), x.dtype)
    arguments = (to_dense(dy, x.dtype), to_dense(x, x.dtype), totals, num_nodes, heads, channels)
    run_kernel(kernels.node_scores_dattention, arguments, runs, x.nbytes * SECONDS_PER_BYTE)
    dattention: Array = totals.sum(axis=0, dtype=FLOAT64, keepdims=True).astype(x.dtype)
    return dattention
