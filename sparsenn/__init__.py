"""Neural-network ops for NumPy arrays and SciPy sparse arrays, each with a dense and a sparse path."""

from ._ops.activations import gelu, gelu_backward, silu, silu_backward
from ._ops.attention import scaled_dot_product_attention, scaled_dot_product_attention_backward
from ._ops.attention import spec as _attention_spec  # noqa: F401
from ._ops.conv import conv1d, conv1d_backward, conv2d, conv2d_backward, conv3d, conv3d_backward
from ._ops.conv.transposed import (
    conv_transpose1d,
    conv_transpose1d_backward,
    conv_transpose2d,
    conv_transpose2d_backward,
    conv_transpose3d,
    conv_transpose3d_backward,
)
from ._ops.cross_entropy import cross_entropy, cross_entropy_backward
from ._ops.dropout import dropout, dropout_backward
from ._ops.frozen import FrozenLayer, freeze
from ._ops.graphs import (
    EdgeMap,
    aggregate,
    aggregate_backward,
    edge_map,
    edge_scores,
    edge_scores_backward,
    edge_softmax,
    edge_softmax_backward,
)
from ._ops.linear import linear, linear_backward
from ._ops.linear import spec as _linear_spec  # noqa: F401
from ._ops.log_softmax import log_softmax, log_softmax_backward
from ._ops.norms import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from ._ops.norms.batch import batch_norm, batch_norm_backward
from ._ops.points import NeighborMap, neighbor_map, sparse_conv, sparse_conv_backward
from ._ops.pool import (
    avg_pool1d,
    avg_pool1d_backward,
    avg_pool2d,
    avg_pool2d_backward,
    avg_pool3d,
    avg_pool3d_backward,
    max_pool1d,
    max_pool1d_backward,
    max_pool2d,
    max_pool2d_backward,
    max_pool3d,
    max_pool3d_backward,
)
from ._ops.pool import spec as _pool_spec  # noqa: F401
from ._ops.relu import relu, relu_backward
from ._ops.softmax import softmax, softmax_backward, sparse_softmax
from ._planning import public as _public
from ._planning.trace import Decision, trace
from ._runtime.memory import get_memory_limit, set_memory_limit
from ._runtime.thread_count import get_num_threads, set_num_threads
from ._tools.calibrate import calibrate
from ._tools.compare import compare
from ._tools.density import density
from ._tools.vjp import vjp

__version__ = "0.1.0"

__all__ = [
    "Decision",
    "EdgeMap",
    "FrozenLayer",
    "NeighborMap",
    "aggregate",
    "aggregate_backward",
    "avg_pool1d",
    "avg_pool1d_backward",
    "avg_pool2d",
    "avg_pool2d_backward",
    "avg_pool3d",
    "avg_pool3d_backward",
    "batch_norm",
    "batch_norm_backward",
    "calibrate",
    "compare",
    "conv1d",
    "conv1d_backward",
    "conv2d",
    "conv2d_backward",
    "conv3d",
    "conv3d_backward",
    "conv_transpose1d",
    "conv_transpose1d_backward",
    "conv_transpose2d",
    "conv_transpose2d_backward",
    "conv_transpose3d",
    "conv_transpose3d_backward",
    "cross_entropy",
    "cross_entropy_backward",
    "density",
    "dropout",
    "dropout_backward",
    "edge_map",
    "edge_scores",
    "edge_scores_backward",
    "edge_softmax",
    "edge_softmax_backward",
    "freeze",
    "gelu",
    "gelu_backward",
    "get_memory_limit",
    "get_num_threads",
    "layer_norm",
    "layer_norm_backward",
    "linear",
    "linear_backward",
    "log_softmax",
    "log_softmax_backward",
    "max_pool1d",
    "max_pool1d_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "max_pool3d",
    "max_pool3d_backward",
    "neighbor_map",
    "relu",
    "relu_backward",
    "rms_norm",
    "rms_norm_backward",
    "scaled_dot_product_attention",
    "scaled_dot_product_attention_backward",
    "set_memory_limit",
    "set_num_threads",
    "silu",
    "silu_backward",
    "softmax",
    "softmax_backward",
    "sparse_conv",
    "sparse_conv_backward",
    "sparse_softmax",
    "trace",
    "vjp",
]


def _build_graph(*call: object) -> object:
    from ._dask import build_graph  # imports Dask

    return build_graph(*call)  # type: ignore[arg-type]


_public.graph_builders.append(_build_graph)
