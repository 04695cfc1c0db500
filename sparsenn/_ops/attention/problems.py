"""Turns each call's arrays into the kernels' `Problem`, with the routines that it needs and no others."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

from sparsenn_kernels.attention import dropping, lists, masks, modifier, moves, products, sums, tile
from sparsenn_kernels.attention.problem import BLOCK, SPAN, Heads, Problem, Steps
from sparsenn_kernels.routines import Routine

from ..._storage.sparse import Operand
from .call import Call, Given
from .heads import BYTE, Matrices, kept_if_small, record

Kernel = Literal["tiles", "few", "rows"]
MakeProblem = Callable[[Operand, Operand, Operand, Given], Problem]
_LONGEST_ITEM = 1 << 30  # in effort: some hundredths of a second


def effort_per_pair(call: Call, kernel: Kernel) -> int:
    """In a tile's multiply-adds. Cuts that change the rounding go by this, and not by one machine's rates."""
    return call.widths + 20 if kernel == "tiles" else 4 * (call.widths + 40)


def matrices_of(call: Call, kernel: Kernel) -> list[Matrices]:
    return [Matrices(x, call.compute, converts=kernel != "rows") for x in call.forms[:3]]


def _steps(call: Call, kernel: Kernel) -> Steps:
    def address(routine: Routine, is_needed: object = True) -> int:
        return routine.address(compute=call.compute) if is_needed else 0

    modify = address(modifier.modify, call.softcap or call.bias)
    merge = address(sums.merge_rows)
    if kernel == "rows":
        find, drop = (
            address(lists.list_dense, not call.has_pattern),
            address(dropping.drop_list, call.options.has_dropout),
        )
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


def problem_maker(call: Call, kernel: Kernel) -> MakeProblem:
    """This is most of a small call's time, so all that can be is made once."""
    layout, matrices, make_mask = call.layout, matrices_of(call, kernel), call.mask_maker(kernel == "rows")
    tables = kept_if_small(layout.heads, lambda: [x.fields(layout.batch, kernel != "rows") for x in matrices])
    steps, scalars = _steps(call, kernel), (call.scale, call.softcap, 0, layout.keys)
    fixed = (steps, layout.queries, layout.keys, layout.width, layout.value_width, *scalars)

    def make(query: Any, key: Any, value: Any, given: Given) -> Problem:
        query_fields, key_fields, value_fields = tables()
        query = record(Heads, (query,) + query_fields)  # noqa: RUF005 (unpacking is slower)
        key = record(Heads, (key,) + key_fields)  # noqa: RUF005
        value = record(Heads, (value,) + value_fields)  # noqa: RUF005
        return record(Problem, (query, key, value, make_mask(given), given.dropout) + fixed)  # noqa: RUF005

    def converting_first(query: Operand, key: Operand, value: Operand, given: Given) -> Problem:
        arrays = [form.readable(x) for form, x in zip(matrices, (query, key, value), strict=True)]
        if any(x.is_converted_in_tiles for x in matrices):  # as bytes, all mixtures of types share one kernel
            arrays = [x.view(BYTE) for x in arrays]
        query, key, value = arrays
        return make(query, key, value, given)

    return make if all(x.is_ready for x in matrices) else converting_first


class Sweeps:
    """Cuts the keys so that no item of a launch takes long. An item has up to `queries` queries."""

    def __init__(self, call: Call, kernel: Kernel, queries: int) -> None:
        keys, effort = call.layout.keys, max(min(queries, call.layout.queries), 4) * effort_per_pair(call, kernel)
        longest = max(_LONGEST_ITEM // effort // SPAN, 1) * SPAN
        is_short = call.band.length + BLOCK <= longest or (kernel == "rows" and call.has_pattern)
        self._starts = range(0, keys or 1, keys or 1 if is_short else longest)
        self.count = len(self._starts)

    def of(self, problem: Problem) -> Iterator[Problem]:
        for start in self._starts:
            yield problem._replace(first_key=start, stop_key=min(start + self._starts.step, problem.keys))
