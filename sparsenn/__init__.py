"""Neural-network ops for NumPy arrays and SciPy sparse arrays, each with a dense and a sparse path."""

from ._dispatch import Decision, trace
from ._ops.attention import scaled_dot_product_attention, scaled_dot_product_attention_backward
from ._ops.dropout import dropout, dropout_backward
from ._ops.linear import linear, linear_backward
from ._ops.pool import (
    max_pool1d,
    max_pool1d_backward,
    max_pool2d,
    max_pool2d_backward,
    max_pool3d,
    max_pool3d_backward,
)
from ._ops.relu import relu, relu_backward
from ._ops.softmax import softmax, softmax_backward, sparse_softmax
from ._runtime.memory import get_memory_limit, set_memory_limit
from ._runtime.thread_count import get_num_threads, set_num_threads
from ._tools.calibrate import calibrate
from ._tools.compare import compare
from ._tools.density import density
from ._tools.vjp import vjp

__version__ = "0.1.0"

__all__ = [
    "Decision",
    "calibrate",
    "compare",
    "density",
    "dropout",
    "dropout_backward",
    "get_memory_limit",
    "get_num_threads",
    "linear",
    "linear_backward",
    "max_pool1d",
    "max_pool1d_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "max_pool3d",
    "max_pool3d_backward",
    "relu",
    "relu_backward",
    "scaled_dot_product_attention",
    "scaled_dot_product_attention_backward",
    "set_memory_limit",
    "set_num_threads",
    "softmax",
    "softmax_backward",
    "sparse_softmax",
    "trace",
    "vjp",
]
