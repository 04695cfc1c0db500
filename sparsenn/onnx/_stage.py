"""A run of a file's nodes that runs as one model of the runtime."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._model.assumptions import SizeError
from .._model.model import Model
from .._model.ops.gathers import OUT_OF_RANGE
from .._model.workspace import Workspace
from .._ops.frozen.weights import Precision


class Settings(NamedTuple):
    """What the stages of one session share."""

    workspace: Workspace
    padding_threshold: float | None = None
    max_threads: int | None = None
    skips_zeros: bool = True
    precision: Precision = "float32"


class Stage(NamedTuple):
    """The nodes from some position up to `stop`, for the inputs that pass its guards."""

    stop: int
    model: Model
    inputs: list[str]
    outputs: list[str]
    # The inputs on whose values it is specialised: a symbol or a number for each integer, or for other types the bytes.
    value_symbols: dict[str, list[str | int]]
    expected_bytes: dict[str, bytes]

    def _bindings(self, values: Mapping[str, Any]) -> dict[str, int]:
        if any(values[name].tobytes() != expected for name, expected in self.expected_bytes.items()):
            raise SizeError("an input has other values than it was translated for")
        bindings: dict[str, int] = {}
        for name, sizes in self.value_symbols.items():
            items = values[name].ravel()[: len(sizes)].tolist()
            expected = [
                bindings.setdefault(size, item) if isinstance(size, str) else size
                for size, item in zip(sizes, items, strict=False)
            ]
            if items != expected or len(items) != len(sizes):
                raise SizeError("an input has other values than it was translated for")
        return bindings

    def run(self, values: dict[str, Any]) -> None:
        """Add its `results` to the values."""
        values.update(zip(self.outputs, self.results(values), strict=True))

    def results(self, values: Mapping[str, Any]) -> list[Any]:
        """Return its outputs. If the values fail a guard, raise `SizeError` before anything runs."""
        bindings = self._bindings(values) if self.value_symbols or self.expected_bytes else None
        try:
            return self.model.run([values[name] for name in self.inputs], bindings)
        except IndexError as error:
            if error.args != (OUT_OF_RANGE,):
                raise
            raise ValueError(
                f"an index is out of range for the tensor that it is gathered from; check the values of {self.inputs}"
            ) from None
