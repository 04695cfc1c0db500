"""Times both paths of an op on the caller's own data."""

import math
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from .._planning.calls import as_tuple, bind, fresh_seed, parameters_of, signature_of, with_spare_state
from .._planning.spec import spec_of
from .._planning.trace import trace, untraced
from .timing import format_seconds, time_in_turns

_BUDGET_SECONDS = 0.3
_BFLOAT16_EPSILON = 2.0**-7
_PATHS = ("dense", "sparse")


@dataclass(frozen=True, repr=False)
class Comparison:
    """`seconds` has the keys "dense", "sparse" and "auto". A path that wouldn't fit in memory takes `inf`."""

    seconds: dict[str, float]
    chosen: str
    _title: str

    def __repr__(self) -> str:
        lines = [self._title, f"{'path':<8}{'time':>10}"]
        for path, seconds in self.seconds.items():
            note = f"  chose {self.chosen}" if path == "auto" else ""
            lines.append(
                f"{path:<8}{format_seconds(seconds):>10}{note}"
                if seconds < math.inf
                else f"{path:<8}   skipped  over the memory limit"
            )
        return "\n".join(lines)


def _arrays(result: Any) -> list[Any]:
    """As NumPy's and SciPy's arrays. A gradient may be a pair of columns and values."""
    parts = [part for each in as_tuple(result) for part in as_tuple(each) if part is not None]
    return [_from_tensor(part) if hasattr(part, "is_sparse_csr") else _from_other(part) for part in parts]


def _from_other(array: Any) -> Any:
    if hasattr(array, "fill_value"):  # pydata/sparse
        entries = array.asformat("coo")
        return scipy.sparse.coo_array((entries.data, tuple(entries.coords)), entries.shape)
    return array


def _from_tensor(tensor: Any) -> Any:
    if str(tensor.dtype) == "torch.bfloat16":  # NumPy has none
        tensor = tensor.float()
    if str(tensor.layout) == "torch.strided":
        return tensor.numpy()
    entries = tensor.to_sparse().coalesce()
    return scipy.sparse.coo_array((entries.values().numpy(), tuple(entries.indices().numpy())), tuple(tensor.shape))


def _largest_of_all(array: Any) -> float:
    return float(np.maximum(array.max(initial=0), -array.min(initial=0)))


def _largest(array: Any) -> float:
    """The largest finite magnitude."""
    largest = _largest_of_all(array)
    return largest if math.isfinite(largest) else float(np.abs(array).max(where=np.isfinite(array), initial=0))


def _differs(first: Any, second: Any, floor: float, epsilon: float) -> bool:
    if scipy.sparse.issparse(first):
        if (
            first.nnz
            and first.format == second.format == "csr"
            and np.array_equal(first.indptr, second.indptr)
            and np.array_equal(first.indices, second.indices)
        ):
            first, second = first.data, second.data
        else:  # a sum that cancels to 0 in one order only leaves the patterns different
            first, second = first.tocoo(), second.tocoo()
            _, slots = np.unique(np.hstack([first.coords, second.coords]), axis=1, return_inverse=True)
            aligned = np.zeros((2, slots.size), first.dtype)
            aligned[0, slots.ravel()[: first.nnz]], aligned[1, slots.ravel()[first.nnz :]] = first.data, second.data
            first, second = aligned
    if np.array_equal(first, second):
        return False
    if first.dtype.kind in "iub":
        return True
    if first.dtype.kind != "f":  # bfloat16
        first, second = first.astype(np.float32), second.astype(np.float32)
    # Reordered sums differ by rounding on the scale of their terms, not of each result.
    precision = 4 * max(float(np.finfo(first.dtype).eps), epsilon) ** 0.6
    scale = max(_largest(first), floor)
    with np.errstate(invalid="ignore", over="ignore"):
        if _largest_of_all(first - second) <= precision * scale:  # the usual case, which `allclose` is slow to see
            return False
    return not np.allclose(first, second, rtol=precision, atol=precision * scale, equal_nan=True)


def _check_agreement(name: str, dense: Any, sparse: Any) -> None:
    firsts = _arrays(dense)
    # A gradient that is 0 in theory, such as dq under a mask of one key, is all rounding.
    is_gradients = len(firsts) >= 3 and not any(map(scipy.sparse.issparse, firsts))
    floor = max(_largest(part) for part in firsts if part.dtype.kind != "i") if is_gradients else 0.0
    epsilon = _BFLOAT16_EPSILON if "bfloat16" in str(getattr(as_tuple(dense)[0], "dtype", "")) else 0.0
    for number, (first, second) in enumerate(zip(firsts, _arrays(sparse), strict=True)):
        if _differs(first, second, floor, epsilon):
            raise RuntimeError(
                f"compare: the dense and sparse paths of {name} disagree in result {number}, by more than rounding; "
                "unless a product multiplied a zero by inf or NaN, this is a fault in sparsenn"
            )


def compare_within(
    budget_seconds: float, op: Callable[..., Any], arguments: dict[str, Any], skipped: Collection[str] = ()
) -> Comparison:
    """A path that is `skipped` takes `inf`, like one that doesn't fit."""
    calls = {path: partial(op, **arguments, path=path) for path in (*_PATHS, "auto") if path not in skipped}
    with untraced():
        with trace() as decisions:
            calls["auto"]()
        if not decisions:
            raise TypeError(
                "compare: the call ran no kernel, as with a Dask array or with dropout turned off; "
                "pass arrays in memory, such as one computed chunk"
            )
        results = {}
        for path in calls.keys() & _PATHS:
            try:
                results[path] = calls[path]()
            except MemoryError:
                del calls[path]
        if len(results) == 2:
            _check_agreement(op.__name__, **results)
        results.clear()
        seconds = {"dense": math.inf, "sparse": math.inf} | time_in_turns(calls, budget_seconds)
    decision = decisions[0]
    title = op.__name__ + ("" if decision.density is None else f" at density {decision.density:.3g}")
    return Comparison(seconds, decision.path, title)


def _on_tensors(op: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """A function of `sparsenn.torch`, made fit to be repeated, and its arguments by name."""
    if "path" not in parameters_of(op):
        raise TypeError(f"compare: op must be one of sparsenn's ops, such as sparsenn.torch.relu, got {op!r}")
    try:
        arguments = dict(signature_of(op).bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise TypeError(f"compare: {op.__name__}: {error}") from None
    if "seed" in parameters_of(op) and arguments.get("seed") is None:
        arguments["seed"] = fresh_seed()  # ours, so that PyTorch's generator stays as it was
    arguments.pop("inplace", None)  # repeated runs would change the input
    return sys.modules["torch"].no_grad()(op), arguments


def compare(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Comparison:
    """Time `op(*args, **kwargs)` on each path, under one seed. Raises `RuntimeError` if the paths disagree.

    `op` may also be a function of `sparsenn.torch`, whose forward pass is timed.

    The result prints as a table. It has `.seconds`, with the keys "dense", "sparse" and "auto", and
    `.chosen`, the path that "auto" took. A path that wouldn't fit in memory is skipped, and takes `inf`.

    >>> import scipy.sparse, sparsenn
    >>> sparsenn.compare(sparsenn.relu, scipy.sparse.eye_array(2000, format="csr")).chosen
    'sparse'
    """
    if getattr(op, "__module__", "").startswith("sparsenn.torch."):
        op, arguments = _on_tensors(op, args, kwargs)
    else:
        arguments = bind("compare", op, args, kwargs)
        arguments = with_spare_state(spec_of(op), arguments)
    if "path" in arguments:
        raise TypeError(f"compare: it runs every path, so leave out path={arguments['path']!r}")
    if arguments.get("out") is not None:  # the caller's array may be an input, which repeated runs would change
        arguments["out"] = np.empty_like(arguments["out"])
    return compare_within(_BUDGET_SECONDS, op, arguments)
