"""What `trace` and `profile` are told of a model's steps."""

from typing import NamedTuple

from .._ops.products.routes import NEARLY_FULL
from .._planning.trace import Decision, record
from .._storage.sampling import estimate_nonzeros
from .builder import ProductNote
from .graph import Node
from .types import Array


class Timed(NamedTuple):
    """What a listener gets beside a decision."""

    layers: list[str]  # the parts of the model whose calls it stands for
    fused: list[str]  # those calls
    weight_density: float | None
    seconds: float
    precision: str = ""  # of a linear layer, with any reason, in a model that was asked for int16


def calls_of(node: Node | None) -> list[str]:
    """Return the names of the calls that a step stands for. Without a node, it lays out a result."""
    if node is None:
        return ["copy"]
    return list(node.source.calls) or [type(node.op).__name__.lower()]


def density_of(x: Array) -> float:
    return estimate_nonzeros(x) / x.size


def report_launches(node: Node | None, note: ProductNote | None, density: float | None, seconds: float) -> None:
    calls = calls_of(node)
    layers = [] if node is None else list(node.source.layers)
    skipped_zeros = note is not None and note.skips_zeros and density is not None and density <= NEARLY_FULL
    path = "sparse" if skipped_zeros or (note is not None and note.is_pruned) else "dense"
    op = calls[1] if calls[0].lower() == "pad" and len(calls) > 1 else calls[0]
    timed = Timed(layers, calls, None if note is None else note.weight_density, seconds)
    reason = "frozen: " + " + ".join(calls)
    if note is not None and note.precision:
        timed = timed._replace(precision=note.precision)
        reason += f", in {note.precision}"
    record(Decision(op, path, density, reason), timed)


def report_call(node: Node, path: str, reason: str, seconds: float) -> None:
    calls = calls_of(node)
    record(Decision(calls[0], path, None, reason), Timed(list(node.source.layers), calls, None, seconds))
