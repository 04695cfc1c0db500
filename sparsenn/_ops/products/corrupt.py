"""Keeps a corrupt weight from being hidden.

Zero times NaN or `inf` is NaN, so skipping an input's zeros would hide such a weight. Under `path="auto"`, a route
that skips the zeros of a dense input therefore checks the weight, and leaves a corrupt one to the dense path.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sparsenn_kernels.finite import find_non_finite

from ..._planning.costs import FITTED_THREADS, Work, add_work, price_steps
from ..._planning.dispatch import NeedsDensePath, Request, Route
from ..._runtime.threads import run_kernel
from ..._storage.forms import Form
from ..._storage.operands import FLOAT32, FLOAT64, DType
from ..._storage.sampling import without_repeats
from ..._storage.sparse import Array
from ..drivers.routes import finished, scaled
from .views import Fill

CORRUPT_WEIGHT = "the weight holds NaN or inf, which skipping zeros would hide"
_FEW_ROWS = 8  # so few gain mostly by not reading the whole weight, which a check would do


def _scan_work(dtype: DType, cells: int) -> Work:
    return {"moved": scaled(dtype, cells)}


def all_finite(x: Array) -> bool:
    """Return whether a dense array of any layout is free of NaN and `inf`. It makes no copy."""
    if x.size == 0 or x.dtype.kind in "biu":
        return True
    x = without_repeats(x)
    x = x.transpose(np.argsort(x.strides)[::-1])
    if x.dtype in (FLOAT32, FLOAT64) and x.flags.c_contiguous:
        found = np.zeros(1, np.int64)
        run_kernel(find_non_finite, (x, found), x.size, FITTED_THREADS * price_steps(_scan_work(x.dtype, x.size)))
        return not found[0]
    with np.errstate(all="ignore"):
        return bool(np.isfinite(x.min()) and np.isfinite(x.max()))


def must_check_weight(request: Request, source: Form, weight: Form, rows: int) -> bool:
    """Return whether a product of so many rows of `source` may skip their zeros only if `weight` is finite."""
    return request.path == "auto" and not source.is_sparse and not weight.is_sparse and rows > _FEW_ROWS


def checking_weight(request: Request, routes: Iterable[Route], source: Form, weight: Form, rows: int) -> list[Route]:
    """Return the routes, with a scan of `weight` added to those that skip the zeros of `source` and need one."""
    if not must_check_weight(request, source, weight, rows):
        return list(routes)

    def after_the_scan(fill: Fill) -> Fill:
        def checked_fill(out: Array, operands: Sequence[Any], bias: Array) -> None:
            if not all_finite(operands[weight.position]):
                raise NeedsDensePath(CORRUPT_WEIGHT)
            fill(out, operands, bias)

        return checked_fill

    def checked(route: Route) -> Route:
        work = add_work(route.work, _scan_work(weight.dtype, weight.size))
        return finished(route._replace(work=work), after_the_scan)

    return [checked(route) if route.lead == source else route for route in routes]
