"""The ways in which a call may be cut into blocks that run apart. An `OpSpec` names one as its `split`.

An array that is `shared` goes whole to every block, and its gradient is the sum of the blocks'.
"""

from typing import NamedTuple


class Cells(NamedTuple):
    """Cut anywhere: all the arrays have one shape, and a result depends only on the cells at its own position."""

    offset: str | None = None  # if it depends on that position too, the option that says where a block starts


class Rows(NamedTuple):
    """Cut between rows. A row lies along the last axis, unless one of these options says otherwise."""

    axis: str | None = None  # the option that holds the row's axis
    trailing_shape: str | None = None  # the option that holds the shape of the row's axes, which come last
    shared: tuple[str, ...] = ()


class Windows(NamedTuple):
    """Cut between the samples of a tensor, which may be flattened. With nothing shared, between channels too."""

    axes: int  # spatial
    shared: tuple[str, ...] = ()


class Channels(NamedTuple):
    """Cut between samples, once each channel's statistics over the whole batch are known."""

    shared: tuple[str, ...]


class Heads(NamedTuple):
    """Cut between attention's batches and heads."""


class Losses(NamedTuple):
    """Cut between the samples of `x` and `target`, whose losses are then reduced."""

    shared: tuple[str, ...] = ()


class Whole(NamedTuple):
    """Don't cut. An array in several blocks is an error, which gives this advice."""

    advice: str


Split = Cells | Rows | Windows | Channels | Heads | Losses | Whole
