"""Turns each call's arrays into the kernels' `Problem`, with the routines that it needs and no others."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

from sparsenn_kernels.attention import dropping, lists, masks, modifier, moves, products, sums, tile
from sparsenn_kernels.attention.problem import BLOCK, SPAN, Heads, Posed, Problem, Steps
from sparsenn_kernels.routines import Routine

from ..._storage.sparse import Operand
from ..seeds import OFF
from .call import Call, Given
from .heads import BYTE, Matrices, kept_if_small
from .masks import NO_BYTES

Kernel = Literal["tiles", "few", "rows"]
Pose = Callable[[Operand, Operand, Operand, Given], Posed]
_LONGEST_ITEM = 1 << 30  # in effort: some hundredths of a second


def effort_per_pair(call: Call, kernel: Kernel) -> int:
    """Return a pair's cost in a tile's multiply-adds. Cuts that change the rounding go by this, not by rates."""
    return call.widths + 20 if kernel == "tiles" else 4 * (call.widths + 40)


def matrices_of(call: Call, kernel: Kernel) -> list[Matrices]:
    return call.matrices(kernel != "rows")


def _steps(call: Call, kernel: Kernel) -> Steps:
    def address(routine: Routine, is_needed: object = True) -> int:
        return routine.address(compute=call.compute) if is_needed else 0

    modify = address(modifier.modify, call.softcap or call.bias)
    merge = address(sums.merge_rows)
    if kernel == "rows":
        find = address(lists.list_dense, not call.has_pattern)
        drop = address(dropping.drop_list, call.options.has_dropout)
        return Steps(find=find, modify=modify, drop=drop, merge=merge)
    is_tiled = kernel == "tiles"
    return Steps(
        score=address(tile.score_tile, is_tiled),
        find=address(masks.find_keys, call.is_restricted),
        exclude=address(masks.exclude, call.is_restricted and is_tiled),
        modify=modify,
        drop=address(dropping.drop_tile, call.options.has_dropout),
        multiply=address(products.multiply),
        add_if_not_finite=address(products.add_if_not_finite, call.is_restricted),
        turn=address(moves.turn, is_tiled),
        merge=merge,
    )


def poser(call: Call, kernel: Kernel) -> Pose:
    layout = call.layout
    matrices = matrices_of(call, kernel)
    steps = _steps(call, kernel)
    make_mask = call.mask_maker(kernel == "rows") if call.is_restricted else None

    def make_problem() -> Problem:
        query, key, value = (Heads(NO_BYTES, *x.fields(layout.batch, kernel != "rows")) for x in matrices)
        sizes = (layout.queries, layout.keys, layout.width, layout.value_width)
        return Problem(
            query, key, value, call.band_mask(0), OFF, steps, *sizes, call.scale, call.softcap, 0, layout.keys
        )

    kept_problem = kept_if_small(layout.heads, make_problem)

    def pose(query: Any, key: Any, value: Any, given: Given) -> Posed:
        problem = kept_problem() if make_mask is None else kept_problem()._replace(mask=make_mask(given))
        return problem, query, key, value, given.dropout

    def converting_first(query: Operand, key: Operand, value: Operand, given: Given) -> Posed:
        arrays = [form.readable(x) for form, x in zip(matrices, (query, key, value), strict=True)]
        if any(x.is_converted_in_tiles for x in matrices):  # as bytes, all mixtures of types share one kernel
            arrays = [x.view(BYTE) for x in arrays]
        query, key, value = arrays
        return pose(query, key, value, given)

    return pose if all(x.is_ready for x in matrices) else converting_first


class Sweeps:
    """Cuts the keys so that no item of a launch takes long. An item has up to `queries` queries."""

    def __init__(self, call: Call, kernel: Kernel, queries: int) -> None:
        keys = call.layout.keys
        effort = max(min(queries, call.layout.queries), 4) * effort_per_pair(call, kernel)
        longest = max(_LONGEST_ITEM // effort // SPAN, 1) * SPAN
        is_short = call.band.length + BLOCK <= longest or (kernel == "rows" and call.has_pattern)
        self._starts = range(0, keys or 1, keys or 1 if is_short else longest)
        self.count = len(self._starts)

    def of(self, posed: Posed) -> Iterator[Posed]:
        problem = posed[0]
        for start in self._starts:
            yield problem._replace(first_key=start, stop_key=min(start + self._starts.step, problem.keys)), *posed[1:]
