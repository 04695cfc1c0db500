"""The passes. Each is a function from a graph to another that computes the same, to rounding."""

from typing import NamedTuple

from ..._ops.frozen.weights import Precision
from ..graph import Graph
from .activations import find_activations
from .attention import find_attention
from .depthwise_pairs import pair_depthwise
from .epilogues import fuse_epilogues
from .formulas import fuse_formulas
from .layouts import move_transposes
from .norms import find_norms
from .padding import Unproven, skip_padding
from .regrouping import regroup
from .rounding import round_products
from .siblings import join_siblings
from .simplify import simplify
from .zeros import mark_zeros


class Optimised(NamedTuple):
    graph: Graph
    why_padding_is_computed: str | None  # if skipping it was asked for


def optimise(
    graph: Graph, *, padding_threshold: float | None = None, skips_zeros: bool = True, precision: Precision = "float32"
) -> Optimised:
    """Run every pass. With a `padding_threshold`, skip the tokens that masks give at most that score."""
    graph = simplify(graph)
    graph = regroup(graph)
    graph = find_activations(graph)
    graph = find_norms(graph)
    graph = find_attention(graph)
    graph = move_transposes(graph)
    graph = simplify(graph)
    if precision == "int16":
        graph = round_products(graph)
    graph = fuse_epilogues(graph)
    reason = None
    if padding_threshold is not None:
        try:
            graph = skip_padding(graph, padding_threshold)
        except Unproven as unproven:
            reason = str(unproven)
    graph = join_siblings(graph)
    if skips_zeros:
        graph = mark_zeros(graph)
    graph = pair_depthwise(graph)
    return Optimised(fuse_formulas(graph), reason)
