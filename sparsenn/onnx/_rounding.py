"""What int16 needs to know across a file's stages, each of which sees only its own nodes."""

from collections import Counter
from collections.abc import Iterator

from .._model.weights import Weight
from ._nodes import Body

_LINEAR = ("MatMul", "Gemm")
_RESCALING = (*_LINEAR, "Conv", "ConvTranspose", "Attention")
_READS_ONLY_FIRST = ("Gather", "GatherElements", "GatherND", "Reshape", "Expand", "Slice")  # the others are indices


def raw_values(body: Body) -> set[str]:
    """Return the values that follow from outside the body with no product or norm between.

    Their features may differ in scale by thousands, so int16 would lose the small ones.
    """
    computed = {name for node in body.nodes for name in node.outputs}
    raw = {name for node in body.nodes for name in node.reads} - computed - body.constants.keys()
    for node in body.nodes:
        sources = node.inputs[:1] if node.operator in _READS_ONLY_FIRST else node.reads
        rescales = node.operator in _RESCALING or node.operator.endswith("Normalization")
        if not rescales and not raw.isdisjoint(sources):
            raw.update(node.outputs)
    return raw


def _readings(body: Body) -> Iterator[tuple[Weight, bool]]:
    """Yield each use of a constant, and whether it is as the weight of a linear layer that may be rounded."""
    raw = raw_values(body)
    for node in body.nodes:
        for position, name in enumerate(node.inputs):
            if name in body.constants:
                yield body.constants[name], node.operator in _LINEAR and position == 1 and node.inputs[0] not in raw
        for inner in node.bodies.values():
            yield from _readings(inner)
    for name in body.constants.keys() & body.outputs:
        yield body.constants[name], False


def keep_tied_weights(body: Body) -> None:
    """Keep the float32 values of a shared weight that some reader needs exact, as an embedding table's does."""
    readings = list(_readings(body))
    readers = Counter(weight for weight, _ in readings)
    for weight in {weight for weight, may_round in readings if readers[weight] > 1 and not may_round}:
        weight.values(keep=True)  # from now on, packing leaves them
