"""The rules for products of one sparse matrix and a dense operand: `linear`, `torch.sparse.mm`, `mm` and `@`.

Each is run as `linear`, on the sparse path: like PyTorch's, it never multiplies an entry that isn't stored.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._ops.linear import linear, linear_backward
from .. import _context, _twins
from .._twins import Twins
from .verdicts import Declined, why_not

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_SPARSE_MM = torch._C._sparse._sparse_mm  # type: ignore[attr-defined]  # what `torch.sparse.mm` shows to a mode
_TAKING_VECTORS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
FUNCTIONS = frozenset({functional.linear, _SPARSE_MM, torch.mm, Tensor.mm, torch.spmm, *_TAKING_VECTORS})
_FEWEST_CELLS = 100e3  # that PyTorch multiplies or moves, in a call that repays taking it


class SparseProduct(NamedTuple):
    """A call as `x @ weight.T + bias`, where `x` or the weight is sparse."""

    function: Any
    x: Tensor
    right: Tensor  # the weight; or, except in `linear`, its transpose
    bias: Tensor | None

    @property
    def is_flipped(self) -> bool:
        return self.function is not functional.linear

    @property
    def is_x_sparse(self) -> bool:
        return self.x.layout != torch.strided

    @property
    def size(self) -> float:
        """The work, as a multiple of the least that is worth taking."""
        sparse, dense = (self.x, self.right) if self.is_x_sparse else (self.right, self.x)
        width = dense.numel() / max(self.x.shape[-1], 1)
        return float(sparse._nnz() * width + dense.numel()) / _FEWEST_CELLS


def has_sparse_operand(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return any(type(value) in _context.PLAIN and value.layout in _LAYOUTS for value in (*args, *kwargs.values()))


def _linear_operands(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Any, Any, Any]:
    """Bind the arguments of `functional.linear`, which may come as keywords."""
    return input, weight, bias


def read_product(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> SparseProduct:
    if function is functional.linear:
        return SparseProduct(function, *_linear_operands(*args, **kwargs))
    is_named_sum = function is _SPARSE_MM and tuple(args[2:]) == ("sum",) and args[0].layout == torch.sparse_csr
    if kwargs or (len(args) != 2 and not is_named_sum):
        raise Declined("it is more than a product")
    return SparseProduct(function, args[0], args[1], None)


def require_takeable(product: SparseProduct) -> None:
    """Raise `Declined` unless `multiply` gives what PyTorch would."""
    function, x, right, bias = product
    sparse, dense = (x, right) if product.is_x_sparse else (right, x)
    if reason := why_not([tensor for tensor in (dense, sparse, bias) if tensor is not None], sparse=sparse):
        raise Declined(reason)
    if sparse.layout not in _LAYOUTS or sparse.dim() != 2 or sparse.sparse_dim() != 2:
        raise Declined("its sparse operand isn't a plain matrix")
    is_vector = dense.dim() == 1 and product.is_x_sparse and function in _TAKING_VECTORS
    if dense.dim() != 2 and not is_vector:
        raise Declined("its dense operand isn't a matrix")
    if bias is not None and bias.shape != right.shape[:1]:
        raise Declined("its bias isn't a row")
    if not product.is_x_sparse and (function in (_SPARSE_MM, torch.spmm) or bias is not None):
        raise Declined("its sparse operand comes second")
    if function is _SPARSE_MM and sparse.layout == torch.sparse_csc and sparse.requires_grad:
        raise Declined("PyTorch has no gradient for its CSC matrix")


def _twins_of(product: SparseProduct) -> Twins:
    is_flipped = product.is_flipped
    is_x_sparse = product.is_x_sparse
    is_on_pattern = product.function is _SPARSE_MM  # the others give a sparse operand a dense gradient
    weight_of: Callable[[Any], Any] = (lambda right: right.T) if is_flipped else (lambda right: right)

    def forward(x: Any, right: Any, bias: Any = None) -> Any:
        return linear(x, weight_of(right), bias, path="sparse")

    def backward(wanted: Sequence[bool], dy: Any, x: Any, right: Any, bias: Any = None) -> Any:
        # The op would give a sparse weight a gradient on its pattern, and a flipped one a transposed gradient.
        is_plain_weight = is_x_sparse and not is_flipped
        dx, dright, dbias = linear_backward(
            dy,
            x,
            weight_of(right),
            need_dx=wanted[0],
            need_dweight=wanted[1] and is_plain_weight,
            dx_on_pattern=wanted[0] and is_on_pattern,
            path="sparse",
        )
        if wanted[1] and not is_plain_weight:
            factors = (x.T, dy.T) if is_flipped else (dy.T, x.T)  # for x.T @ dy, or dy.T @ x
            dright = linear(*factors, path="sparse" if is_x_sparse else "auto")
        return dx, dright, dbias

    def needed(wanted: Sequence[bool]) -> list[bool]:
        """Return which operands to save. A sparse one always is, since a gradient's layout may follow from it."""
        return [is_x_sparse or wanted[1], not is_x_sparse or wanted[0], False][: len(wanted)]

    return Twins(forward, backward, product.function, needed, has_dense_gradients=not is_on_pattern)


def multiply(product: SparseProduct) -> Tensor:
    _, x, right, bias = product
    if right.dim() == 1:
        return multiply(product._replace(right=right[:, None]))[:, 0]
    y = _twins.run(_twins_of(product), *([x, right] if bias is None else [x, right, bias]))
    return y.t().contiguous().t() if right.layout == torch.sparse_coo else y  # as PyTorch lays it out
