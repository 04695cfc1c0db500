"""Attention, which reads heads where the projections left them, and writes them where the next layer wants them."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sparsenn_kernels.attention import in_model as kernels

from ..._ops.attention.in_model import launch_attention
from ..assumptions import Assumptions
from ..builder import Builder
from ..graph import Node, Op
from ..sizes import Size
from ..types import BOOL, FLOAT32, INT64, Array, DType, TensorType
from ..views import Sizes, View
from .common import common_dtype
from .reductions import softmax

MASKS = ("allowed", "bias", "addend")
_BY_TOKENS = (0, 2, 1, 3)  # the order in memory of (samples, heads, tokens, width) in a linear layer's rows


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(query @ key.T * scale + where(allowed, bias, fill) + addend) @ value`.

    The three operands are (samples, heads, tokens, width). Several of the query's heads may share a key and a value.
    The masks are optional named operands, broadcast to (samples, heads, queries, keys). A query with no key gets 0.

    Where padding is skipped, the operands are one sample that holds the kept tokens of all, one after another. Then
    `starts` has where each sample begins, and ends in their number; and `positions` has each token's own position.
    """

    rescales: ClassVar[bool] = True

    scale: float
    is_causal: bool = False  # no query sees a key of a later position
    fill: float = -math.inf
    padded_length: Size = 0  # where padding is skipped: the number of tokens that each sample had

    def result_type(
        self, assume: Assumptions, query: TensorType, key: TensorType, value: TensorType, **named: TensorType
    ) -> TensorType:
        if (query.rank, key.rank, value.rank) != (4, 4, 4):
            raise ValueError(f"attention needs (samples, heads, tokens, width), got {query}, {key} and {value}")
        samples, heads, queries, width = query.shape
        assume.equal_shapes(key.shape[:3], value.shape[:3], "the sizes of attention's key and value")
        assume.equal_shapes(key.shape[::3], (samples, width), "the sizes of attention's query and key")
        assume.at_least(key.shape[1], 1, "the number of a key's heads")
        assume.equal(heads % key.shape[1], 0, "0 and the number of query heads that have no key")
        scores = (samples, heads, queries, key.shape[2])
        if "starts" in named:
            scores = (named["starts"].shape[0] - 1, heads, self.padded_length, self.padded_length)
        for name in named.keys() & MASKS:
            assume.stretches_to(named[name].shape, scores, "the sizes of attention's mask and scores")
        if "allowed" in named and named["allowed"].dtype != BOOL:
            raise TypeError(f"attention's `allowed` must be boolean, got {named['allowed']}")
        dtype = common_dtype(query, key, value, named.get("bias"), named.get("addend"))
        return TensorType(dtype, (samples, heads, queries, value.shape[3]))

    def has_kernel(self, node: Node) -> bool:
        return node.dtype == FLOAT32

    def reference(self, query: Array, key: Array, value: Array, **named: Array) -> Array:
        added = np.where(named.get("allowed", True), named.get("bias", 0), self.fill) + named.get("addend", 0)
        if "starts" not in named:
            return self._attend(query, key, value, added)
        assert isinstance(self.padded_length, int)
        starts = named["starts"]
        added = np.broadcast_to(added, (len(starts) - 1, query.shape[1], self.padded_length, self.padded_length))
        results = []
        for sample, mask in enumerate(added):
            own = slice(starts[sample], starts[sample + 1])
            positions = named["positions"][own]
            operands = [x[:, :, own] for x in (query, key, value)]
            results.append(self._attend(*operands, mask[:, positions[:, None], positions]))  # type: ignore[call-arg]
        return np.concatenate(results, 2)

    def _attend(self, query: Array, key: Array, value: Array, added: Array) -> Array:
        group = query.shape[1] // key.shape[1]
        scores = query @ key.repeat(group, 1).mT * self.scale + added.astype(query.dtype)
        if self.is_causal:
            scores = np.where(np.tri(*scores.shape[2:], dtype=BOOL), scores, -np.inf)
        return np.asarray(softmax(scores, -1) @ value.repeat(group, 1), query.dtype)

    def launch(self, builder: Builder, shape: Sizes, query: View, key: View, value: View, **named: View) -> View:
        samples, heads, queries, value_width = shape
        keys, width = key.shape[2:]
        tokens = kernels.Tokens(are_packed=False, starts=_nothing(INT64), positions=_nothing(INT64))
        if "starts" in named:
            assert isinstance(self.padded_length, int)
            tokens = kernels.Tokens(are_packed=True, starts=named["starts"], positions=named["positions"])
            samples = named["starts"].size - 1
            queries = keys = self.padded_length
        operands = [x if x.strides[3] == 1 else builder.laid_out(x) for x in (query, key, value)]
        y = builder.new_in_order(shape, _BY_TOKENS)

        scores = (samples, heads, queries, keys)
        masks = kernels.Masks(
            allowed=_mask(builder, named.get("allowed"), scores, BOOL),
            bias=_mask(builder, named.get("bias"), scores, FLOAT32),
            addend=_mask(builder, named.get("addend"), scores, FLOAT32),
            has_allowed="allowed" in named,
            has_bias="bias" in named,
            has_addend="addend" in named,
            fill=self.fill,
        )
        sizes = kernels.Sizes(
            heads=heads,
            group=heads // key.shape[1],
            queries=queries,
            keys=keys,
            width=width,
            value_width=value_width,
            scale=self.scale,
            is_causal=self.is_causal,
        )
        launch_attention(tuple([_stack(x) for x in (*operands, y)]), masks, tokens, sizes, samples)
        return y

    def may_give_zeros(self, node: Node, operands_may: list[bool]) -> bool:
        return False


def _nothing(dtype: DType) -> Array:
    return np.zeros(1, dtype)


def _stack(x: View) -> kernels.Stack:
    sample, head, row = (stride if size > 1 else 0 for size, stride in zip(x.shape[:3], x.strides[:3], strict=True))
    return kernels.Stack(x, sample, head, row, x.strides[3])


def _mask(builder: Builder, mask: View | None, scores: Sizes, dtype: DType) -> kernels.Stack:
    """A mask is made contiguous along the keys, once for all the layers that share it."""
    if mask is None:
        return kernels.Stack(_nothing(dtype), 0, 0, 0, 1)
    mask = mask.expanded(scores)
    if mask.strides[3] != 1:
        for axis in range(3):
            if mask.strides[axis] == 0:
                mask = mask.sliced(axis, 0, 1)
        mask = builder.laid_out(mask)
    return _stack(mask)
