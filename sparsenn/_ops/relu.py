"""ReLU."""

from typing import Any

from sparsenn_kernels import relu as kernels

from .._dispatch import Path
from .._public import op
from .._runtime.threads import run_kernel
from .._storage.assembly import filter_entries
from .._storage.blocks import run_in_blocks, should_stream
from .._storage.convert import SECONDS_PER_BYTE, SECONDS_PER_ENTRY, to_csr, values_at
from .._storage.operands import float_type, native, operand, require_shape
from .._storage.results import OutFormat, Result, is_alike, shortcut
from .._storage.sparse import Array, Operand, Sparse, with_values
from .routes import NOT_WORTH_SCANNING_BYTES, dense_route, lookup_work, most_entries, sparse_route


def _dense_forward(first: int, last: int, x: Array, y: Array) -> None:
    run_kernel(kernels.relu_dense_forward, (x, y, should_stream(y, x)), last - first, y.nbytes * SECONDS_PER_BYTE)


def _dense_backward(first: int, last: int, dy: Array, x: Array, dx: Array) -> None:
    arguments = (dy, x, dx, should_stream(dx, dy))
    run_kernel(kernels.relu_dense_backward, arguments, last - first, 1.5 * dx.nbytes * SECONDS_PER_BYTE)


@op
def relu(x: Any, *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None) -> Any:
    """`max(x, 0)`, in the type of `x`. NaN passes through. The result is sparse if `x` is.

    >>> import sparsenn
    >>> sparsenn.relu([-1.0, 2.0])
    array([0., 2.])
    """
    if (y := shortcut(x, path, out, out_format)) is not None:
        _dense_forward(0, y.size, x, y)
        return y
    return _forward(operand("x", x), path, out, out_format)


def _forward(x: Operand, path: Path, out: Array | None, out_format: OutFormat) -> Any:
    result = Result(
        x.shape, native(x.dtype), [x], sparse=isinstance(x, Sparse), out=out, out_format=out_format, in_place=True
    )

    def dense() -> Any:
        return run_in_blocks(_dense_forward, x.size, [x], result, x.size * result.compute.itemsize * SECONDS_PER_BYTE)

    def sparse() -> Any:
        csr = to_csr(x, result.compute)
        return result.from_csr(
            filter_entries(csr, lambda y, first, last: kernels.relu_csr_forward(csr, y, first, last), SECONDS_PER_ENTRY)
        )

    return result.produce(
        "relu",
        path,
        dense_route("relu", dense, x.size, [x], result, most_entries(x)),
        sparse_route("relu", sparse, x, result, worth_scanning=False),
        is_exact=True,
    )


@op
def relu_backward(
    dy: Any, x: Any, *, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None
) -> Any:
    """0 where `x <= 0`, and `dy` elsewhere. `x` may be ReLU's input or its output.

    The result is sparse if either is.

    >>> import sparsenn
    >>> sparsenn.relu_backward([5.0, 7.0], [-1.0, 2.0])
    array([0., 7.])
    """
    if (dx := shortcut(dy, path, out, out_format, NOT_WORTH_SCANNING_BYTES)) is not None and is_alike(x, dy):
        _dense_backward(0, dx.size, dy, x, dx)
        return dx
    return _backward(operand("dy", dy), operand("x", x), path, out, out_format)


def _backward(dy: Operand, x: Operand, path: Path, out: Array | None, out_format: OutFormat) -> Any:
    require_shape("dy", dy, x.shape, "x")
    # The gradient is nonzero only where both are, so the sparse path follows the sparser one.
    lead, other = sorted((x, dy), key=lambda value: (not isinstance(value, Sparse), most_entries(value)))
    result = Result(
        x.shape,
        float_type(dy, x),
        [dy, x],
        sparse=isinstance(lead, Sparse),
        out=out,
        out_format=out_format,
        in_place=True,
    )
    dtype = result.compute

    def dense() -> Any:
        return run_in_blocks(_dense_backward, x.size, [dy, x], result, 1.5 * x.size * dtype.itemsize * SECONDS_PER_BYTE)

    def sparse() -> Any:
        pattern = to_csr(lead, dtype)
        looked_up = values_at(pattern, other, dtype)
        gradient, gate = (with_values(pattern, looked_up), pattern.data) if lead is x else (pattern, looked_up)
        return result.from_csr(
            filter_entries(
                gradient,
                lambda dx, first, last: kernels.relu_csr_backward(gradient, gate, dx, first, last),
                SECONDS_PER_ENTRY,
            )
        )

    return result.produce(
        "relu_backward",
        path,
        dense_route("relu_backward", dense, x.size, [dy, x], result, most_entries(lead)),
        sparse_route(
            "relu_backward", sparse, lead, result, lambda n: lookup_work(other, n), lambda n: n * dtype.itemsize
        ),
        is_exact=True,
    )
