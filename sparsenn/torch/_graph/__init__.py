"""Turns a graph that Dynamo captured into programs of our launches, with PyTorch's own calls between them.

    opening -> sizes -> effects -> formulas -> matching -> fusing -> padding -> stretches    once for each graph
    binding -> steps, products, attention, tokens                                            once for each set of sizes

The passes rewrite the graph in place. A call that is taken becomes a call of one of the steps.
"""

from collections.abc import Callable
from typing import Any

from torch import fx

from ..._planning.trace import is_tracing
from .._context import graph_break, is_outermost
from .._frozen.session import ENTRY_NAME, current
from . import effects, formulas, fusing, matching, opening, padding, sizes, stretches
from .running import Stretch, run_traced


def _rewrite(module: fx.GraphModule) -> str | None:
    """Returns why no padding is skipped, if that was asked for."""
    graph, unskipped = module.graph, None
    opening.spell_out(graph)
    symbols = sizes.Sizes(graph)
    effects.drop_identities(graph)
    effects.mark(graph)
    formulas.replace(graph, symbols)
    for node in list(graph.nodes):
        matching.replace(node, symbols)
        fusing.fuse(node, symbols)
    fusing.join_siblings(graph, symbols)
    if current.skips_padding:
        is_whole = is_outermost(ENTRY_NAME) and not graph_break(module)
        unskipped = padding.skip(graph) if is_whole else "its graph breaks, so not every use of a token can be seen"
    stretches.gather(graph, symbols)
    symbols.drop_unused()
    return unskipped


def backend(module: fx.GraphModule, inputs: list[Any], **unused: Any) -> Callable[..., Any]:
    graph = module.graph
    reason = None if effects.keeps_its_shapes(graph) else "the graph changes a tensor's shape in place"
    unskipped = reason if current.skips_padding else None
    try:
        unskipped = unskipped if reason else _rewrite(module)
    except LookupError as error:  # which Dynamo would pass on as the model's own
        raise RuntimeError(repr(error)) from error
    compiled = fx.GraphModule(module, graph)
    compiled.meta |= {"reason": reason, "interruption": graph_break(module), "unskipped": unskipped}
    forward = compiled.forward

    def run(*values: Any) -> Any:
        return run_traced(compiled, values) if is_tracing() else forward(*values)

    has_steps = any(isinstance(getattr(node.target, "__self__", None), Stretch) for node in graph.nodes)
    reasons = [node.meta["reason"] for node in graph.nodes if node.meta.get("reason")]
    run.obstacle = None if has_steps else reason or next(iter(reasons), "sparsenn has no step for its calls")  # type: ignore[attr-defined]
    run.writes_to_weights = False  # type: ignore[attr-defined]
    return run
