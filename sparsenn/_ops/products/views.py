"""Operands as the product kernels read them: in place by their strides, unless they need converting."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.csr import Csr
from sparsenn_kernels.products.strided import Strided

from ..._planning.costs import Work
from ..._storage.convert import csr_bytes, to_csr, to_dense, transposed, typed
from ..._storage.forms import Form
from ..._storage.operands import DType
from ..._storage.sparse import Array, Shape
from ..drivers.routes import densifying_work, scan_work

Fill = Callable[[Array, Sequence[Any], Array], None]  # (the result, the call's operands, the bias)


def c_steps(shape: Shape, unit: int = 1) -> Shape:
    """Return the steps of a C-ordered array. A step is a stride in elements."""
    return tuple([unit * math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def memory_order(form: Form) -> Shape:
    """Return the axes from the outermost in memory to the innermost."""
    if form.is_contiguous or form.is_sparse or 0 in form.strides:
        return tuple(range(form.ndim))
    return tuple(sorted(range(form.ndim), key=lambda axis: -abs(form.strides[axis])))


def steps_in_order(shape: Shape, order: Shape) -> Shape:
    """Return the steps of a contiguous array whose axes lie in this order."""
    steps = c_steps(tuple([shape[axis] for axis in order]))
    return tuple([steps[order.index(axis)] for axis in range(len(shape))])


def in_order(flat: Array, shape: Shape, order: Shape) -> Array:
    """View a flat array as one of `shape` whose axes lie in this order."""
    return flat.reshape([shape[axis] for axis in order]).transpose([order.index(axis) for axis in range(len(shape))])


def merged_step(shape: Sequence[int], steps: Sequence[int]) -> int | None:
    """Return the step of these axes taken as one, or None if they can't be."""
    axes = [(size, step) for size, step in zip(shape, steps, strict=True) if size != 1]
    is_even = all(outer == size * step for (_, outer), (size, step) in pairwise(axes))
    if not is_even:
        return None
    return axes[-1][1] if axes else 1


class View(NamedTuple):
    """An operand as a dense array of `dtype`."""

    form: Form
    dtype: DType
    steps: Shape  # in elements
    order: Shape | None  # the axes' order in its copy, if it needs one

    @classmethod
    def of(cls, form: Form, dtype: DType) -> "View":
        if form.is_sparse or form.dtype != dtype or any(stride % dtype.itemsize for stride in form.strides):
            return cls.copied(form, dtype, memory_order(form))
        return cls(form, dtype, tuple([stride // dtype.itemsize for stride in form.strides]), None)

    @classmethod
    def copied(cls, form: Form, dtype: DType, order: Shape | None = None) -> "View":
        order = order or tuple(range(form.ndim))
        return cls(form, dtype, steps_in_order(form.shape, order), order)

    def read(self, operands: Sequence[Any]) -> Array:
        """Return an array whose first element is where `steps` count from."""
        x: Array = operands[self.form.position]
        if self.order is None:
            return x
        return to_dense(x if self.form.is_sparse else x.transpose(self.order), self.dtype)

    @property
    def nbytes(self) -> float:
        return 0 if self.order is None else self.form.size * self.dtype.itemsize + self.form.csr_copy_bytes(self.dtype)

    @property
    def work(self) -> Work:
        return {} if self.order is None else {"stagings": 1, **densifying_work(self.form, self.dtype)}


class Matrix(NamedTuple):
    """An operand with some of its axes flattened into rows and the others into columns."""

    view: View
    rows: int
    columns: int
    row_step: int
    column_step: int
    is_flipped: bool = False  # its rows are the operand's last axis

    @classmethod
    def of(cls, form: Form, dtype: DType) -> "Matrix":
        """Return the operand with its last axis as the columns, and all the others as the rows."""
        view = View.of(form, dtype)
        if (row_step := merged_step(form.shape[:-1], view.steps[:-1])) is None:
            view = View.copied(form, dtype)
            row_step = form.shape[-1]
        return cls(
            view, math.prod(form.shape[:-1]), form.shape[-1], row_step, view.steps[-1] if form.shape[-1] > 1 else 1
        )

    @property
    def T(self) -> "Matrix":
        return Matrix(self.view, self.columns, self.rows, self.column_step, self.row_step, not self.is_flipped)

    @property
    def form(self) -> Form:
        return self.view.form

    @property
    def steps(self) -> tuple[int, int]:
        return self.row_step, self.column_step

    def strided(self, operands: Sequence[Any]) -> Strided:
        return Strided(self.view.read(operands), self.row_step, self.column_step)

    def array(self, operands: Sequence[Any]) -> Array:
        data = self.view.read(operands)
        strides = (self.row_step * data.itemsize, self.column_step * data.itemsize)
        return np.lib.stride_tricks.as_strided(data, (self.rows, self.columns), strides, writeable=False)

    @property
    def is_stored_flipped(self) -> bool:
        """Whether its entries lie column by column: those of a transposed CSR matrix do, and a CSC matrix's."""
        return self.is_flipped != self.form.is_transposed

    def csr(self, operands: Sequence[Any]) -> Csr:
        x = operands[self.form.position]
        dtype = self.view.dtype
        if self.form.is_transposed:
            stored = typed(x.by_columns, dtype)
        else:
            stored = to_csr(x, dtype, (self.columns, self.rows) if self.is_flipped else (self.rows, self.columns))
        return transposed(stored) if self.is_stored_flipped else stored

    def csr_reader(self) -> Callable[[Sequence[Any]], Csr]:
        """Return `csr`, or a quicker function if the operand is that matrix already."""
        form = self.form
        position = self.form.position
        is_ready = form.is_sparse and form.ndim == 2 and form.dtype == self.view.dtype and not form.is_transposed
        return (lambda operands: operands[position].csr) if is_ready and not self.is_flipped else self.csr

    @property
    def csr_bytes(self) -> float:
        form = self.form
        dtype = self.view.dtype
        refolding = 3 * (form.ndim > 2) + form.is_converted + (form.dtype != dtype)
        copies = self.is_stored_flipped + (refolding if form.is_sparse else 2)
        return csr_bytes(self.rows + self.columns * self.is_stored_flipped, form.entries * copies, dtype)

    @property
    def csr_work(self) -> Work:
        form = self.form
        work = {} if form.is_sparse else scan_work(self.view.dtype, form.size, form.entries)
        if form.is_sparse and form.ndim > 2:  # it is held as one row, and each of its own gets a pointer
            work = {"filled": 2 * math.prod(form.shape[:-1])}
        return work | ({"transposed": form.entries, "transposed_rows": self.rows} if self.is_stored_flipped else {})


class Product(NamedTuple):
    """`a @ b + bias`, into a result with these steps."""

    a: Matrix
    b: Matrix
    out_steps: tuple[int, int]
    bias_steps: tuple[int, int] = (0, 0)
    held_bytes: float = 0  # what the call holds besides this product's workspace

    @property
    def T(self) -> "Product":
        """The same product as `b.T @ a.T`."""
        return Product(self.b.T, self.a.T, self.out_steps[::-1], self.bias_steps[::-1], self.held_bytes)

    @property
    def dtype(self) -> DType:
        return self.a.view.dtype

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Rows, depth and columns."""
        return self.a.rows, self.a.columns, self.b.columns
