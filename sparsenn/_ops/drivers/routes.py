"""The two routes of an op whose dense path runs in blocks, with the work and memory of their conversions."""

import math
from collections.abc import Callable, Sequence

from ..._planning.costs import Model, Work, add_work
from ..._planning.dispatch import Route, Run
from ..._storage.convert import csr_bytes
from ..._storage.forms import Form
from ..._storage.operands import DType
from ..._storage.result import Result
from .blocks import block_bytes, is_staged

Prepare = Callable[[float], Run]


def finished(route: Route, finish: Callable[[Run], Run]) -> Route:
    """The same route, prepared as what `finish` makes of its run."""
    return route._replace(prepare=lambda seconds: finish(route.prepare(seconds)))


def scaled(dtype: DType, cells: float) -> float:
    """Dense work counts 4-byte cells, so that one rate serves every type."""
    return cells * dtype.itemsize / 4


def scan_work(dtype: DType, cells: float, entries: float) -> Work:
    """Finding the nonzeros in dense cells, and storing them as CSR."""
    runs = cells / 64
    busy_runs = runs * -math.expm1(-entries / (runs or 1))
    return {"assemblies": 1, "scanned": scaled(dtype, cells), "found": entries, "busy_runs": busy_runs}


def transposing_work(x: Form) -> Work:
    """Making CSR of a CSC matrix."""
    return {"transposed": x.entries, "transposed_rows": x.rows} if x.is_transposed else {}


def densifying_work(x: Form, dtype: DType) -> Work:
    """Making `x` what a dense kernel reads."""
    if x.is_sparse:
        return {"expanded": scaled(dtype, x.size), "scattered": x.entries, **transposing_work(x)}
    return {} if x.is_ready(dtype) else {"copied": scaled(dtype, x.size)}


def lookup_work(x: Form, entries: float) -> Work:
    """Reading `x` at another operand's entries."""
    if x.is_sparse:
        return {"alignments": 1, "merged": entries + x.entries, **transposing_work(x)}
    return {"alignments": 1, "gathered": entries, "gathered_lines": min(entries, x.size * x.dtype.itemsize / 64)}


def dense_route(
    model: Model,
    prepare: Prepare,
    items: int,
    inputs: Sequence[Form],
    result: Result,
    result_entries: float,
    work: Work | None = None,
    workspace: float = 0,
    group: int = 1,
) -> Route:
    """For a `prepare` that returns `in_blocks`. The model has "overhead" and "cells", and any kinds in `work`."""
    dtype = result.compute
    parts = [{"overhead": 1.0, "cells": scaled(dtype, inputs[-1].size)}, work or {}]
    if is_staged(inputs, result):
        parts += [{"stagings": 1}, *[densifying_work(x, dtype) for x in inputs if not result.reads(x)]]
    if result.is_sparse:
        parts.append(scan_work(dtype, result.size, min(result_entries, result.size)))
    nbytes = result.nbytes(result_entries) + block_bytes(items, inputs, result, group) + workspace
    nbytes += sum(x.csr_copy_bytes(dtype) for x in inputs)
    return Route("dense", model, add_work(*parts), nbytes, prepare)


def sparse_route(
    model: Model,
    prepare: Prepare,
    lead: Form,
    result: Result,
    work: Work | None = None,
    workspace: float = 0,
    growth: float = 1,
    worth_scanning: bool = True,
) -> Route:
    """For a run that follows the entries of `lead`, and makes at most `growth` entries from each.

    The model has "overhead", "rows" and "entries", and any kinds in `work`. If finding the zeros of a dense `lead`
    costs as much as the op itself, it is not `worth_scanning`.
    """
    dtype, made = result.compute, min(lead.entries * growth, result.size)
    parts = [{"overhead": 1.0, "rows": lead.rows, "entries": lead.entries}, transposing_work(lead), work or {}]
    copied_entries = 0.0
    if not lead.is_sparse:
        parts.append(scan_work(dtype, lead.size, lead.entries))
        copied_entries += 2 * lead.entries
    if not result.is_sparse:
        parts.append({"filled": scaled(dtype, result.size), "scattered": made})
        copied_entries += 2 * made
    nbytes = result.nbytes(made) + csr_bytes(lead.rows, copied_entries, dtype) + lead.csr_copy_bytes(dtype) + workspace
    return Route("sparse", model, add_work(*parts), nbytes, prepare, lead, not (lead.is_sparse or worth_scanning))
