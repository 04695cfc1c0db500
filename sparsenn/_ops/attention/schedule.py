"""Cuts attention backward into tasks, no two of which add to the same memory.

The cuts depend only on the problem, never on the thread count, so neither does the result. Every count below is
a product of axes, since along each axis an array either has a matrix per head or shares one among neighbours.
"""

import math

import numpy as np

from sparsenn_kernels.attention.gradients import Schedule
from sparsenn_kernels.attention.problem import BLOCK
from sparsenn_kernels.attention.sums import MOST_ADDITIONS

from ..._storage.operands import FLOAT64
from ..._storage.sparse import Shape
from .call import Call
from .heads import head_numbers
from .pairs import Pairs
from .problems import Kernel, effort_per_pair

_WANTED_TASKS = 16
_BACKWARD_PER_FORWARD = 2.5
_EFFORT_PER_COPY = 500_000  # to allocate, clear and add a part's own gradients
_EFFORT_PER_COPIED_CELL = 50
_MOST_COPIED_BIAS_CELLS = 1 << 16  # in all parts together


def _padded(own: Shape, batch: Shape) -> Shape:
    return (1,) * (len(batch) - len(own)) + own


def _power_of_two_below(count: float) -> int:
    return 1 << (max(int(count), 1).bit_length() - 1)


class BiasShape:
    """The gradient of the bias as (matrices, rows, columns). An edge bias has one row, but no queries share it."""

    def __init__(self, call: Call) -> None:
        assert call.bias is not None
        shape = call.bias.shape
        is_edges = call.forms.edge_bias is not None
        self.batch = shape[:-1] if is_edges else shape[:-2]
        rows, columns = (1, shape[-1]) if is_edges else _padded(shape, (1, 1))[-2:]
        self.cells = call.bias.size
        self.matrix_cells = rows * columns
        self.row_stride = columns * (rows > 1)
        self.is_row_shared = rows == 1 and not is_edges
        additions = (
            call.layout.heads // (math.prod(self.batch) or 1) * (call.layout.queries if self.is_row_shared else 1)
        )
        self.dtype = FLOAT64 if additions > MOST_ADDITIONS else call.compute


class Cuts:
    """A slab is a matrix of dk and one of dv, for the heads that share both a key and a value."""

    def __init__(self, call: Call, kernel: Kernel, pairs: Pairs, bias: BiasShape | None) -> None:
        layout = call.layout
        self._batch = call.layout.batch
        key, value = (_padded(own, layout.batch) for own in layout.batches[1:])
        self.slab_shape = self._group_shape = tuple(map(math.lcm, key, value))
        if bias is not None:
            self._group_shape = tuple(map(math.gcd, self.slab_shape, _padded(bias.batch, layout.batch)))
        self.slabs = math.prod(self.slab_shape)
        groups = math.prod(self._group_shape)
        self._members = layout.heads // groups
        heads_per_slab = layout.heads // self.slabs
        slabs_per_group = self.slabs // groups

        # As many parts as are wanted, as far as their own gradients add little to the time.
        effort = (
            _BACKWARD_PER_FORWARD * effort_per_pair(call, kernel) * (pairs.allowed if kernel == "rows" else pairs.tiled)
        )
        copy_effort = _EFFORT_PER_COPY + slabs_per_group * layout.keys * call.widths * _EFFORT_PER_COPIED_CELL
        wanted = -(-_WANTED_TASKS // groups)
        affordable = min(wanted, effort / groups / copy_effort / (8 if groups < 8 else 30))
        most_member_parts = _MOST_COPIED_BIAS_CELLS // bias.cells if bias is not None else wanted
        self._cuts_slabs = slabs_per_group == 1
        if self._cuts_slabs:
            self._grain = 1
            self._query_parts = _power_of_two_below(min(affordable, call.blocks_per_head))
            self._member_parts = _power_of_two_below(
                min(affordable / self._query_parts, self._members, most_member_parts)
            )
        else:  # between slabs, a cut copies only the bias's gradient
            self._grain = heads_per_slab
            self._member_parts = _power_of_two_below(min(wanted, slabs_per_group, most_member_parts))
            self._query_parts = _power_of_two_below(min(affordable / self._member_parts, call.blocks_per_head))

        self.tasks = groups * self._member_parts * self._query_parts
        self.slab_copies = self._query_parts * (self._member_parts if self._cuts_slabs else 1)
        self._bias_cells, self._is_row_shared = (0, False) if bias is None else (bias.cells, bias.is_row_shared)
        self.bias_copies = self._member_parts * (self._query_parts if self._is_row_shared else 1)
        members = -(-self._members // self._grain // self._member_parts) * self._grain
        blocks = -(-call.blocks_per_head // self._query_parts)
        self.units = members * blocks  # of the longest task
        additions = min(members, heads_per_slab) * (min(blocks * BLOCK, layout.queries) if kernel == "rows" else blocks)
        self.has_long_sums = additions > MOST_ADDITIONS

    def schedule(self) -> Schedule:
        slabs = head_numbers(self._batch, self.slab_shape)
        order = np.argsort(head_numbers(self._batch, self._group_shape) * self.slabs + slabs, kind="stable")
        return Schedule(
            heads=order,
            slabs=slabs[order],
            members=self._members,
            member_parts=self._member_parts,
            grain=self._grain,
            query_parts=self._query_parts,
            slabs_per_member_part=self.slabs * self._query_parts * self._cuts_slabs,
            slabs_per_query_part=self.slabs,
            dbias_per_member_part=self._bias_cells,
            dbias_per_query_part=self._bias_cells * self._member_parts * self._is_row_shared,
            first_unit=0,
            stop_unit=self.units,
        )
