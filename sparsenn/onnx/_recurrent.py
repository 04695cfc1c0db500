"""LSTM, GRU and RNN in NumPy: one product for all the inputs, and then one for each time step's hidden state."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._model.types import Array
from .._runtime.memory import require_memory
from ._nodes import FileNode

Activation = Callable[[Array], Any]
State = tuple[Array, ...]  # the hidden state, and then an LSTM's cell state: each (batch, hidden)

# Each function, and the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], dict[str, float]]] = {
    "relu": (lambda x: np.maximum(x, 0), {}),
    "tanh": (np.tanh, {}),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), {}),
    "softsign": (lambda x: x / (1 + np.abs(x)), {}),
    "softplus": (lambda x: np.logaddexp(x, 0), {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), {"alpha": 0.2, "beta": 0.5}),
    "leakyrelu": (lambda x, alpha: np.where(x < 0, alpha * x, x), {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: np.where(x > alpha, x, 0), {"alpha": 1.0}),
    "elu": (lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), {"alpha": 1.0}),
}
_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # for each direction


class _Cell(NamedTuple):
    """One direction of a layer. Each kind's method takes a time step's projected input, (batch, gates, hidden)."""

    attributes: dict[str, Any]
    activations: list[Activation]
    weight: Array  # of the hidden state: (gates, hidden, hidden)
    bias: Array  # likewise: (gates, hidden)
    peepholes: Array | None  # (3, hidden)

    def _project(self, hidden: Array, gates: slice = slice(None)) -> Array:
        weight = self.weight[gates]
        product = hidden @ weight.reshape(-1, weight.shape[-1]).T
        projected: Array = product.reshape(len(hidden), *weight.shape[:2]) + self.bias[gates]
        return projected

    def _activate(self, number: int, x: Array) -> Any:
        clip = self.attributes.get("clip")
        return self.activations[number](x if clip is None else np.clip(x, -clip, clip))

    def rnn(self, x: Array, hidden: Array) -> State:
        return (self._activate(0, x + self._project(hidden))[:, 0],)

    def gru(self, x: Array, hidden: Array) -> State:
        gates = self._activate(0, x[:, :2] + self._project(hidden, slice(0, 2)))
        update, reset = gates.swapaxes(0, 1)
        if self.attributes.get("linear_before_reset"):
            recurrent = reset * self._project(hidden, slice(2, 3))[:, 0]
        else:
            recurrent = self._project(reset * hidden, slice(2, 3))[:, 0]
        candidate = self._activate(1, x[:, 2] + recurrent)
        return ((1 - update) * candidate + update * hidden,)

    def lstm(self, x: Array, hidden: Array, cell: Array) -> State:
        input_gate, output_gate, forget_gate, candidate = (x + self._project(hidden)).swapaxes(0, 1)
        if self.peepholes is not None:
            input_gate = input_gate + self.peepholes[0] * cell
            forget_gate = forget_gate + self.peepholes[2] * cell
        input_gate = self._activate(0, input_gate)
        forget_gate = 1 - input_gate if self.attributes.get("input_forget") else self._activate(0, forget_gate)
        cell = forget_gate * cell + input_gate * self._activate(1, candidate)
        if self.peepholes is not None:
            output_gate = output_gate + self.peepholes[1] * cell
        return self._activate(0, output_gate) * self.activations[2](cell), cell  # ONNX Runtime doesn't clip the cell


class _Kind(NamedTuple):
    advance: Callable[..., State]
    gates: int
    states: int
    activations: list[str]  # by default


KINDS = {
    "RNN": _Kind(_Cell.rnn, gates=1, states=1, activations=["Tanh"]),
    "GRU": _Kind(_Cell.gru, gates=3, states=1, activations=["Sigmoid", "Tanh"]),
    "LSTM": _Kind(_Cell.lstm, gates=4, states=2, activations=["Sigmoid", "Tanh", "Tanh"]),
}


def _activations(node: FileNode, directions: int) -> Iterator[Activation]:
    """Yield each direction's functions in turn. Only one that has an alpha or a beta takes the next in that list."""
    defaults = KINDS[node.operator].activations * directions
    names = [name.decode() for name in node.attributes.get("activations", ())] or defaults
    if len(names) < len(defaults):
        raise ValueError(f"it must have {len(defaults)} activations, got {names}")
    given = {key: iter(node.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"its activation {name!r} is unknown")
        function, parameters = _ACTIVATIONS[name.lower()]
        yield partial(function, **{key: next(given[key], default) for key, default in parameters.items()})


def _checked(name: str, operand: Array | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return an operand in the type that is computed in. One that is omitted is zeros."""
    if operand is None:
        return np.zeros(shape, dtype)
    if operand.shape != shape:
        raise ValueError(f"its {name} must have the shape {shape}, got {operand.shape}")
    return operand.astype(dtype, copy=False)


def _scan(
    advance: Callable[..., State], projected: Array, state: State, lengths: Array, y: Array, *, is_reversed: bool
) -> State:
    """Fill `y`, (time, batch, hidden), and return the last state. A sample keeps its state outside its length."""
    times = range(lengths.max(initial=0))
    shortest = lengths.min(initial=len(times))
    for time in reversed(times) if is_reversed else times:
        advanced = advance(projected[time], *state)
        if time < shortest:
            state = advanced
            y[time] = state[0]
        else:
            is_running = (time < lengths)[:, None]
            state = tuple([np.where(is_running, new, old) for new, old in zip(advanced, state, strict=True)])
            y[time] = np.where(is_running, state[0], 0)
    return tuple([np.where(lengths[:, None] > 0, part, 0) for part in state])  # an empty sequence ends in zeros


def recurrent_layer(
    node: FileNode,
    x: Array,
    input_weight: Array,
    hidden_weight: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_hidden: Array | None = None,
    initial_cell: Array | None = None,
    peepholes: Array | None = None,
) -> list[Array]:
    """Return every time step's hidden state, the last one, and an LSTM's last cell state."""
    kind = KINDS[node.operator]
    is_reversed = _IS_REVERSED.get(node.attributes.get("direction", "forward"))
    if is_reversed is None:
        raise ValueError(f"its direction must be one of {list(_IS_REVERSED)}")
    initial = [initial_hidden, initial_cell][: kind.states]
    is_batch_first = bool(node.attributes.get("layout"))
    if is_batch_first:
        x = x.swapaxes(0, 1)
        initial = [None if part is None else part.swapaxes(0, 1) for part in initial]

    directions = len(is_reversed)
    times, batch, features = x.shape
    size: int = node.attributes.get("hidden_size") or hidden_weight.shape[-1]
    width = kind.gates * size
    dtype = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
    input_weight = _checked("W", input_weight, (directions, width, features), dtype)
    hidden_weight = _checked("R", hidden_weight, (directions, width, size), dtype)
    require_memory(str(node), (times + kind.states) * batch * (width + directions * size) * dtype.itemsize)
    bias = _checked("B", bias, (directions, 2 * width), dtype).reshape(directions, 2, kind.gates, size)
    states = [_checked("initial state", part, (directions, batch, size), dtype).copy() for part in initial]
    if peepholes is not None:
        peepholes = _checked("P", peepholes, (directions, 3 * size), dtype).reshape(directions, 3, size)
    lengths = np.full(batch, times) if lengths is None else _checked("sequence_lens", lengths, (batch,), lengths.dtype)
    if ((lengths < 0) | (lengths > times)).any():
        raise ValueError(f"its sequence_lens must be from 0 to {times}, got {lengths}")

    activations = _activations(node, directions)
    rows = x.reshape(times * batch, features).astype(dtype, copy=False)
    y = np.zeros((times, directions, batch, size), dtype)
    for direction in range(directions):
        cell = _Cell(
            node.attributes,
            activations=[next(activations) for _ in kind.activations],
            weight=hidden_weight[direction].reshape(kind.gates, size, size),
            bias=bias[direction, 1],
            peepholes=None if peepholes is None else peepholes[direction],
        )
        projected = (rows @ input_weight[direction].T).reshape(times, batch, kind.gates, size)
        projected += bias[direction, 0]
        first = tuple([part[direction] for part in states])
        advance = partial(kind.advance, cell)
        last = _scan(advance, projected, first, lengths, y[:, direction], is_reversed=is_reversed[direction])
        for part, values in zip(states, last, strict=True):
            part[direction] = values

    if is_batch_first:
        y = y.transpose(2, 0, 1, 3)
        states = [part.swapaxes(0, 1) for part in states]
    return [result.astype(x.dtype, copy=False) for result in (y, *states)]
