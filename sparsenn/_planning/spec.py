"""One record per op. The tools and the adapters read these, and hold no list of ops."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._storage.operands import DType
from .._storage.sparse import Shape
from .splits import Split

Op = Callable[..., Any]
Arguments = dict[str, Any]  # by name
Trial = tuple[Op, Arguments]


class Gradient(NamedTuple):
    """One result of the backward op."""

    of: str  # the forward op's argument
    switch: str | None = None  # the backward op's keyword that asks for it or skips it
    reads: tuple[str, ...] | None = None  # the arrays whose values it needs besides `dy`; None for all that are taken


LAYER_GRADIENTS = (  # of a product with a weight and a bias
    Gradient("x", "need_dx", reads=("weight",)),
    Gradient("weight", "need_dweight", reads=("x",)),
    Gradient("bias", reads=()),
)


class Extra(NamedTuple):
    """A second result of the forward op, which it returns if `flag` is set."""

    flag: str
    name: str  # under which the backward op takes it
    dtype: DType
    shape: Callable[[Shape], Shape]  # from the first result's
    is_kept: bool  # whether it saves the backward op more than it costs


class Samples(NamedTuple):
    """Calls to the op, for `sparsenn bench` and for calibration."""

    shape: Shape  # a typical one
    axes: str  # what the shape's numbers mean; "..." allows any number of them
    matrix_shape: Callable[[Shape], tuple[int, int]]  # of the array whose density matters
    arguments: Callable[[Any, Shape | None, DType], Arguments]  # a forward call around that array, for a shape
    trials: Callable[["OpSpec", Any], Iterator[Trial]]  # random calls, both ways, given a `Dice`
    is_dy_sparse: bool = False  # whether a typical `dy` is zero where the output is


@dataclass(frozen=True, kw_only=True, eq=False)
class OpSpec:
    """The backward op takes `dy`, and then by name any of the forward op's arguments and results."""

    forward: Op
    backward: Op
    arrays: tuple[str, ...]  # the forward op's parameters that take arrays
    gradients: tuple[Gradient, ...]  # in the order that the backward op returns them
    # The first result's shape, from all the arguments. It reads only an array's `.shape`, whose sizes may be symbolic.
    shape: Callable[[Arguments], Shape]
    samples: Samples
    split: Split  # how a call may be cut into blocks
    output_as: str | None = None  # the backward op's parameter that takes the forward op's result
    extra: Extra | None = None
    keeps_integers: bool = False
    updated: tuple[str, ...] = ()  # the arrays that the forward op may write to

    @property
    def name(self) -> str:
        return self.forward.__name__


SPECS: dict[str, OpSpec] = {}  # by the forward op's name


def declare(**fields: Any) -> OpSpec:
    """Register an op's record, and return it."""
    spec = OpSpec(**fields)
    SPECS[spec.name] = spec
    return spec


def spec_of(op: Op) -> OpSpec:
    """Return the record of a forward or a backward op."""
    return SPECS.get(op.__name__) or next(spec for spec in SPECS.values() if spec.backward is op)


def is_forward(op: Op) -> bool:
    return op.__name__ in SPECS


def shape_of_x(arguments: Arguments) -> Shape:
    return tuple(arguments["x"].shape)
