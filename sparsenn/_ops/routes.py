"""The two routes of an op whose dense path runs in blocks, with the work and memory of their conversions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from .._costs import Work
from .._dispatch import Route
from .._storage.blocks import block_bytes
from .._storage.convert import csr_bytes
from .._storage.operands import DType, density_of
from .._storage.results import Result
from .._storage.sparse import Operand, Sparse

NOT_WORTH_SCANNING_BYTES = 1 << 20  # the dispatcher wouldn't measure an array this small


def scaled(dtype: DType, cells: float) -> float:
    """Dense work counts 4-byte cells, so that one rate serves every type."""
    return cells * dtype.itemsize / 4


def scan_work(dtype: DType, cells: float, entries: float) -> Work:
    """Finding the nonzeros in dense cells. A run of 64 that holds any costs a mispredicted branch."""
    runs = cells / 64
    return {"scanned": scaled(dtype, cells), "found": entries, "busy_runs": runs * -math.expm1(-entries / (runs or 1))}


def dense_route(
    model: str,
    run: Callable[[], Any],
    items: int,
    inputs: Sequence[Operand],
    result: Result,
    result_entries: float,
    work: Callable[[], Work] = dict,
    workspace: float = 0,
) -> Route:
    """For a `run` that calls `run_in_blocks`. `work` is the kernel's own, beyond a pass over the cells."""

    def total_work(_: float) -> Work:
        total = {"calls": 1.0, "cells": scaled(result.compute, inputs[-1].size), **work()}
        stored = [x for x in inputs if isinstance(x, Sparse)]
        if stored:
            total["sparse_inputs"] = len(stored)
            total["expanded"] = scaled(result.compute, sum([x.size for x in stored]))
            total["scattered"] = sum([x.entries for x in stored])
        if result.is_sparse:
            total["sparse_results"] = 1
            total.update(scan_work(result.compute, result.size, min(result_entries, result.size)))
        return total

    def nbytes(_: float) -> float:
        return result.nbytes(result_entries) + block_bytes(items, inputs, result) + workspace

    return Route("dense", f"{model}/dense", run, total_work, nbytes)


def sparse_route(
    model: str,
    run: Callable[[], Any],
    lead: Operand,
    result: Result,
    work: Callable[[float], Work] = lambda entries: {},
    workspace: Callable[[float], float] = lambda entries: 0,
    growth: float = 1,
    worth_scanning: bool = True,
) -> Route:
    """For a `run` that follows the entries of `lead`, and makes at most `growth` entries from each.

    `work` and `workspace` are functions of the number of entries. If finding the zeros of a dense `lead`
    costs as much as the op itself, it is not `worth_scanning`.
    """
    is_stored = isinstance(lead, Sparse)
    rows = lead.csr.rows if isinstance(lead, Sparse) else math.prod(lead.shape[:-1])

    def total_work(density: float) -> Work:
        entries = density * lead.size
        total = {"calls": 1.0, "rows": rows, "entries": entries, **work(entries)}
        if is_stored:
            total["sparse_inputs"] = 1
        else:
            total.update(scan_work(result.compute, lead.size, entries))
        if result.is_sparse:
            total["sparse_results"] = 1
        else:
            total["filled"], total["scattered"] = (
                scaled(result.compute, result.size),
                min(entries * growth, result.size),
            )
        return total

    def nbytes(density: float) -> float:
        entries = density * lead.size
        made = min(entries * growth, result.size)
        copies = (0 if is_stored else 2 * entries) + (0 if result.is_sparse else 2 * made)
        return result.nbytes(made) + csr_bytes(rows, copies, result.compute) + workspace(entries)

    return Route("sparse", f"{model}/sparse", run, total_work, nbytes, density_of(lead), is_stored or worth_scanning)


def most_entries(x: Operand) -> int:
    return x.entries if isinstance(x, Sparse) else x.size


def lookup_work(x: Operand, entries: float) -> Work:
    """Reading `x` at another operand's entries."""
    if isinstance(x, Sparse):
        return {"second_inputs": 1, "merged": entries + x.entries}
    return {"gathered": entries, "gathered_lines": min(entries, x.size * x.dtype.itemsize / 64)}
