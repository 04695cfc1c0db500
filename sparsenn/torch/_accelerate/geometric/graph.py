"""Reads a layer's `edge_index` or sparse matrix, and its nodes' features, as PyTorch Geometric does."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._ops.graphs import EdgeMap, edge_map
from ..layouts import alias
from ..verdicts import Declined, why_not


class Ends(NamedTuple):
    """The features that a layer gathers at each edge's source and target, and the number of rows in its result."""

    source: Tensor
    target: Tensor | None
    targets: int


def is_matrix(adjacency: Any) -> bool:
    return isinstance(adjacency, Tensor) and adjacency.layout != torch.strided


def require_takeable(*tensors: Any) -> None:
    given = [tensor for tensor in tensors if tensor is not None]
    if not all(isinstance(tensor, Tensor) for tensor in given):
        raise Declined("an operand isn't a tensor")
    if reason := why_not(given):
        raise Declined(reason)


def ends_of(layer: Any, adjacency: Any, size: Any, source: Any, target: Any = None) -> Ends:
    """Check the features' rows against `size` and each other. `source` may be a pair, which has the target's too."""
    sizes = layer._check_input(adjacency, size)  # of the nodes in each row of an `edge_index`
    source_row, target_row = (0, 1) if layer.flow == "source_to_target" else (1, 0)
    features = [(source_row, source), (target_row, target)]
    if isinstance(source, tuple | list):  # the generated methods read a pair in one way for either flow
        source, target = source
        features = [(0, source), (1, target)]
    require_takeable(source)
    for row, tensor in features:
        if tensor is not None:
            layer._set_size(sizes, row, tensor)
    return Ends(source, target, sizes[source_row] if sizes[target_row] is None else sizes[target_row])


def _matrix_indices(matrix: Tensor) -> Any:
    """Return a matrix's columns and rows, which are the sources and the targets, in the order of its values."""
    if matrix.dim() != 2 or matrix.sparse_dim() != 2:
        raise Declined("its sparse matrix has batch or dense axes")
    if matrix.layout == torch.sparse_coo:
        return alias(matrix.indices()).numpy()[::-1]
    if matrix.layout not in (torch.sparse_csr, torch.sparse_csc):
        raise Declined(f"it has a matrix in layout {matrix.layout}")
    is_by_rows = matrix.layout == torch.sparse_csr
    indptr = alias(matrix.crow_indices() if is_by_rows else matrix.ccol_indices()).numpy()
    minor = alias(matrix.col_indices() if is_by_rows else matrix.row_indices()).numpy()
    if indptr[0] != 0 or indptr[-1] != len(minor):
        raise Declined("its sparse matrix is malformed")
    major = np.arange(len(indptr) - 1).repeat(np.diff(indptr))
    return np.stack([minor, major] if is_by_rows else [major, minor])


def map_of(layer: Any, adjacency: Any, num_nodes: tuple[int, int]) -> EdgeMap:
    is_forward = layer.flow == "source_to_target"
    if is_forward and type(adjacency) is getattr(sys.modules["torch_geometric"], "EdgeIndex", None):
        adjacency = adjacency.as_tensor()
    if type(adjacency) is not Tensor and type(adjacency) is not torch.nn.Parameter:
        raise Declined(f"its edges are a {type(adjacency).__name__}")
    if not adjacency.is_cpu:
        raise Declined(f"its edges are on {adjacency.device}")
    if is_matrix(adjacency):
        if adjacency.shape != num_nodes[::-1]:
            raise Declined("its matrix doesn't fit its features")
        indices = _matrix_indices(adjacency)
    elif adjacency.dtype in (torch.int64, torch.int32):
        indices = alias(adjacency).numpy()[:: 1 if is_forward else -1]
    else:
        raise Declined(f"its edges are {adjacency.dtype}")
    if indices.size == 0:
        raise Declined("it has no edges")
    return edge_map(indices, num_nodes)
