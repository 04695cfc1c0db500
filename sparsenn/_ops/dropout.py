"""Dropout. The mask is never stored: it is a function of the seed and each entry's position."""

from typing import Any

from sparsenn_kernels import dropout as kernels
from sparsenn_kernels.random_bits import Dropout

from .._arguments import flag, integer
from .._dispatch import Path
from .._public import op
from .._runtime.threads import run_kernel
from .._storage.assembly import filter_entries
from .._storage.blocks import run_in_blocks, should_stream
from .._storage.convert import SECONDS_PER_ENTRY, to_csr
from .._storage.operands import float_type, operand
from .._storage.results import OutFormat, Result, shortcut
from .._storage.sparse import Array, Sparse
from .routes import dense_route, most_entries, sparse_route
from .seeds import dropout_settings

_SECONDS_PER_CELL = 0.3e-9


@op
def dropout(
    x: Any,
    p: float = 0.5,
    training: bool = True,
    *,
    seed: int | None = None,
    offset: int = 0,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """Drop each entry with probability `p`, and scale the rest by `1 / (1 - p)`. Sparse if `x` is.

    The mask depends only on `seed`, `p`, and each entry's row-major position plus `offset`. With no seed, a
    fresh one is drawn.

    >>> import numpy as np, sparsenn
    >>> sparsenn.dropout(np.ones(6), 0.5, seed=1)
    array([2., 2., 0., 2., 0., 2.])
    """
    settings = dropout_settings("p", p, flag("training", training), seed, integer("offset", offset), False)
    return _apply("dropout", "x", x, settings, path, out, out_format)


@op
def dropout_backward(
    dy: Any,
    p: float = 0.5,
    training: bool = True,
    *,
    seed: int | None = None,
    offset: int = 0,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The gradient of `dropout`, given the same `p`, `seed` and `offset`. Sparse if `dy` is.

    >>> import numpy as np, sparsenn
    >>> sparsenn.dropout_backward(np.full(6, 3.0), 0.5, seed=1)
    array([6., 6., 0., 6., 0., 6.])
    """
    settings = dropout_settings("p", p, flag("training", training), seed, integer("offset", offset), True)
    return _apply("dropout_backward", "dy", dy, settings, path, out, out_format)


def _apply(
    op_name: str, name: str, value: Any, settings: Dropout, path: Path, out: Array | None, out_format: OutFormat
) -> Any:
    def compute(first: int, last: int, block: Array, y: Array) -> None:
        arguments = (block, y, settings, first, should_stream(y, block))
        run_kernel(kernels.dropout_dense_forward, arguments, y.size, y.size * _SECONDS_PER_CELL)

    if (y := shortcut(value, path, out, out_format)) is not None:
        compute(0, y.size, value, y)
        return y
    x = operand(name, value)
    result = Result(
        x.shape, float_type(x), [x], sparse=isinstance(x, Sparse), out=out, out_format=out_format, in_place=True
    )

    def dense() -> Any:
        return run_in_blocks(compute, x.size, [x], result, x.size * _SECONDS_PER_CELL)

    def sparse() -> Any:
        csr = to_csr(x, result.compute)
        return result.from_csr(
            filter_entries(
                csr,
                lambda y, first, last: kernels.dropout_csr_forward(csr, settings, y, first, last),
                2 * SECONDS_PER_ENTRY,
            )
        )

    return result.produce(
        op_name,
        path,
        dense_route("dropout", dense, x.size, [x], result, most_entries(x)),
        sparse_route("dropout", sparse, x, result, worth_scanning=False),
        is_exact=True,
    )
