"""What the generic tests know of each op. Each module lists the records of one family as `OPS`."""

from collections.abc import Callable
from dataclasses import dataclass

from hypothesis import strategies as st

# At, below and above the vector widths, the tile heights and the block sizes.
EDGES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 31, 32, 33, 47, 63, 64, 65, 127, 128, 129]
edges, small = st.sampled_from(EDGES), st.integers(1, 3)
seeds = st.integers(0, 2**64 - 1)


@dataclass(frozen=True)
class Op:
    forward: Callable
    backward: Callable
    reference: Callable
    reference_backward: Callable
    draw: Callable  # Hypothesis's draw -> (input shapes by name, options)
    example: tuple  # the same, fixed, with 2-D arrays
    saved: tuple = ("x",)  # what backward takes after dy; "y" is the output
    sparse_if: tuple = ()  # the result is sparse if one of these is
    gradient_sparse_if: tuple = ()
    is_exact: bool = False
    in_place: bool = False
    needs_sparse: bool = False
    keeps_weight_pattern: bool = True  # in the gradient of a sparse weight
    is_relative: bool = False  # whether each element of the result is accurate relative to itself

    @property
    def name(self):
        return self.forward.__name__


def any_shape(draw):
    return (*draw(st.lists(small, max_size=2)), draw(st.one_of(edges, st.sampled_from([300, 1100]))))


def with_any_axis(draw):
    shape = tuple(draw(st.permutations(any_shape(draw))))
    return {"x": shape}, {"axis": draw(st.integers(-len(shape), len(shape) - 1))}
