"""The ops that a graph can hold: one record for each, as `graph.Op` describes it. Axes are never negative."""

from .attention import Attention
from .elementwise import Cast, Elementwise, Formula
from .gathers import Gather, GatherElements, Resize
from .joins import Concat, Pad
from .matmul import MatMul
from .norms import BatchNorm, LayerNorm
from .opaque import Opaque
from .pools import Pool
from .products import Conv, Linear, Product
from .reductions import CumSum, Reduce, Softmax
from .shapes import Expand, Reshape, Slice, Transpose

__all__ = [
    "Attention",
    "BatchNorm",
    "Cast",
    "Concat",
    "Conv",
    "CumSum",
    "Elementwise",
    "Expand",
    "Formula",
    "Gather",
    "GatherElements",
    "LayerNorm",
    "Linear",
    "MatMul",
    "Opaque",
    "Pad",
    "Pool",
    "Product",
    "Reduce",
    "Reshape",
    "Resize",
    "Slice",
    "Softmax",
    "Transpose",
]
