"""Elementwise functions with broadcasting, casts, and the formulas into which a pass fuses them."""

from dataclasses import dataclass

import numpy as np

from sparsenn_kernels.model.formula import FUNCTIONS

from ..assumptions import Assumptions
from ..builder import Builder
from ..formulas import Call, Number, Operand, Term, call, launch_formula
from ..graph import AxisMap, Node, Op, Role
from ..types import BFLOAT16, BOOL, FLOAT16, FLOAT32, KERNEL_TYPES, Array, DType, TensorType
from ..views import Sizes, View
from .common import broadcast_axes, common_dtype
from .functions import COMPARISONS, REFERENCES, converted

_MAKE_ZEROS = frozenset(["relu", "relu6", "hardsigmoid", "hardswish", "maximum", "minimum", "where", *COMPARISONS])
_KEEP_ZEROS = frozenset(["multiply", "divide", "negative", "abs", "sqrt", "tanh", "gelu", "gelu_tanh", "silu"])


def makes_zeros(function: str | None) -> bool:
    return function in _MAKE_ZEROS


@dataclass(frozen=True)
class Pointwise(Op):
    """An op that the formula kernel runs."""

    def as_term(self) -> Term:
        """Return its formula in float32, where a truth value is 0 or 1."""
        raise NotImplementedError

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return broadcast_axes(node.operands[int(role)], node)


def _launch(builder: Builder, term: Term, operands: tuple[View, ...], shape: Sizes, dtype: DType) -> View:
    """The result lies as the first operand does that isn't broadcast."""
    whole = [x for x in operands if x.shape == shape and all(x.strides[axis] for axis in x.order[-1:])]
    y = builder.new_in_order(shape, whole[0].order if whole else range(len(shape)), dtype)
    inner = y.order[-1:]

    def readable(x: View) -> View:
        """One that runs across the result's rows is first transposed in vectors."""
        is_across = x.shape == shape and any(x.strides[axis] > 1 and shape[axis] > 1 for axis in inner)
        return builder.laid_out(x, y.strides) if is_across and x.dtype == FLOAT32 else x

    return launch_formula(term, [readable(x) for x in operands], y)


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """One of the functions in `functions.REFERENCES`. Its operands have one type, but for `where`'s condition."""

    function: str

    def result_type(self, assume: Assumptions, *operands: TensorType) -> TensorType:
        arity = FUNCTIONS[self.function].__code__.co_argcount
        if len(operands) != arity:
            raise ValueError(f"{self.function} takes {arity} operands, got {len(operands)}")
        dtype = common_dtype(*(operands[1:] if self.function == "where" else operands))
        shape = assume.broadcast([operand.shape for operand in operands])
        return TensorType(BOOL if self.function in COMPARISONS else dtype, shape)

    def has_kernel(self, node: Node) -> bool:
        if self.function == "where":
            return node.operands[0].dtype == BOOL and node.dtype == FLOAT32
        return node.operands[0].dtype == FLOAT32

    def reference(self, *operands: Array) -> Array:
        return np.asarray(REFERENCES[self.function](*operands))

    def as_term(self) -> Term:
        return call(self.function, *map(Operand, range(FUNCTIONS[self.function].__code__.co_argcount)))

    def launch(self, builder: Builder, shape: Sizes, *operands: View) -> View:
        return _launch(builder, self.as_term(), operands, shape, BOOL if self.function in COMPARISONS else FLOAT32)

    def may_give_zeros(self, node: Node, operands_may: list[bool]) -> bool:
        return makes_zeros(self.function) or (self.function in _KEEP_ZEROS and any(operands_may))


@dataclass(frozen=True)
class Cast(Pointwise):
    dtype: DType

    def result_type(self, assume: Assumptions, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def has_kernel(self, node: Node) -> bool:
        """The kernel goes through float32, so that must be one of the two types."""
        source = node.operands[0].dtype
        if self.dtype == FLOAT32:
            return source in KERNEL_TYPES
        return source == FLOAT32 and self.dtype in (FLOAT16, BFLOAT16, BOOL)

    def reference(self, x: Array) -> Array:
        return converted(x, self.dtype)

    def as_term(self) -> Term:
        if self.dtype == BOOL:
            return call("not_equal", Operand(0), Number.of(0))
        if self.dtype == FLOAT32:
            return Operand(0)
        return call("round_to_float16" if self.dtype == FLOAT16 else "round_to_bfloat16", Operand(0))

    def launch(self, builder: Builder, shape: Sizes, x: View) -> View:
        return _launch(builder, Operand(0), (x,), shape, self.dtype)  # storing converts


@dataclass(frozen=True)
class Formula(Pointwise):
    """Several elementwise ops in one pass over memory."""

    term: Term
    dtype: DType

    def result_type(self, assume: Assumptions, *operands: TensorType) -> TensorType:
        return TensorType(self.dtype, assume.broadcast([operand.shape for operand in operands]))

    def has_kernel(self, node: Node) -> bool:
        return True

    def reference(self, *operands: Array) -> Array:
        def value_of(term: Term) -> Array:
            if isinstance(term, Call):
                return np.asarray(REFERENCES[term.function](*map(value_of, term.arguments)), FLOAT32)
            if isinstance(term, Operand):
                return converted(operands[term.position], FLOAT32)
            return np.array(float(term.spelling), FLOAT32)

        return converted(value_of(self.term), self.dtype)

    def as_term(self) -> Term:
        return self.term

    def launch(self, builder: Builder, shape: Sizes, *operands: View) -> View:
        return _launch(builder, self.term, operands, shape, self.dtype)
