"""Features at the occupied sites of a grid, and the maps that layers have found among those."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..._ops.points import NeighborMap, neighbor_map
from ..._ops.points.sites import as_columns, checked_coordinates, first_row, require_inside
from ..._storage.sparse import Shape
from .._calls import run_op
from .._context import never_compiled
from .._routing import require_eager
from .._tensors import check


class KeyedMap(NamedTuple):
    """What an `indice_key` names. As in spconv, a later layer returns these very tensors."""

    neighbors: NeighborMap
    input_indices: Tensor
    output_indices: Tensor


class SparseConvTensor:
    """`features` is `(N, channels)`, and `indices` is `(N, 1 + D)`: each site's sample, and then its position."""

    __module__ = "sparsenn.torch.spconv"  # by which a pickle names it

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Any = None,
        voxel_num: Any = None,
        indice_dict: dict[Any, KeyedMap] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Any = None,
    ) -> None:
        self.features, self.indices, self.batch_size = features, indices, batch_size
        self.spatial_shape = [int(size) for size in spatial_shape]
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.benchmark = grid, voxel_num, benchmark
        self._latest: dict[tuple[Shape, Shape], NeighborMap] = {}  # submanifold maps, by kernel and dilation
        self._check_shapes()

    def _check_shapes(self) -> None:
        check("SparseConvTensor", "features", self.features)
        check("SparseConvTensor", "indices", self.indices)
        if self.features.dim() != 2 or self.indices.dim() != 2 or self.indices.shape[1] != 1 + len(self.spatial_shape):
            raise ValueError(
                f"SparseConvTensor: for spatial_shape={self.spatial_shape}, features must be (N, channels) and indices "
                f"(N, {1 + len(self.spatial_shape)}), got {tuple(self.features.shape)} and {tuple(self.indices.shape)}"
            )

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": {}}

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """A tensor of the same sites."""
        other = object.__new__(SparseConvTensor)
        other.__dict__.update(self.__dict__)
        other.features, other.spatial_shape = feature, list(self.spatial_shape)
        return other

    def shadow_copy(self) -> "SparseConvTensor":
        return self.replace_feature(self.features)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        """Row by row, so both must have the same sites."""
        return self.replace_feature(self.features + (other if isinstance(other, Tensor) else other.features))

    __radd__ = __add__

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    def find_indice_pair(self, key: Any) -> KeyedMap | None:
        return None if key is None else self.indice_dict.get(key)

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """Of the positions at which any channel isn't zero. The channels of `x` come last."""
        is_occupied = (x != 0).any(-1)
        return cls(x[is_occupied], is_occupied.nonzero().int(), x.shape[1:-1], len(x))

    @never_compiled
    def dense(self, channels_first: bool = True) -> Tensor:
        """`(batch, channels, *spatial_shape)`, or with the channels last."""
        self._check_sites()
        channels, (sample, *position) = self.features.shape[1:], self.indices.long().T
        shape = (*channels, *self.spatial_shape) if channels_first else (*self.spatial_shape, *channels)
        grid = self.features.new_zeros((int(self.batch_size), *shape))
        (grid.movedim(1, -1) if channels_first else grid)[sample, *position] = self.features
        return grid

    def _coordinates(self) -> Any:
        """Models assign to the attributes, so each use checks them."""
        require_eager("sparse_conv", {"features": self.features})
        self._check_shapes()
        if len(self.features) != len(self.indices):
            raise ValueError(
                f"SparseConvTensor: it has {len(self.features)} rows of features, but {len(self.indices)} of indices"
            )
        coordinates = self.indices.detach().numpy()
        if len(coordinates) and coordinates[:, 0].max() >= int(self.batch_size):
            is_outside = coordinates[:, 0] >= int(self.batch_size)
            raise ValueError(
                f"SparseConvTensor: a sample must be below batch_size={self.batch_size}, "
                f"and {first_row(is_outside, coordinates)}"
            )
        return coordinates

    def _new_map(self, kernel_size: Sequence[int], **options: Any) -> NeighborMap:
        given = {"coordinates": self._coordinates(), "kernel_size": kernel_size, "spatial_shape": self.spatial_shape}
        neighbors: NeighborMap = run_op(neighbor_map, given | options)
        return neighbors

    def _fits(self, neighbors: NeighborMap) -> bool:
        is_alike = neighbors.spatial_shape == tuple(self.spatial_shape)
        return is_alike and np.array_equal(neighbors.coordinates, self._coordinates())

    def _submanifold_map(self, kernel_size: Sequence[int], dilation: Sequence[int]) -> NeighborMap:
        """Layers share one even without an `indice_key`."""
        neighbors = self._latest.get(key := (tuple(kernel_size), tuple(dilation)))
        if neighbors is None or not self._fits(neighbors):
            neighbors = self._latest[key] = self._new_map(kernel_size, dilation=dilation, submanifold=True)
        return neighbors

    def _check_range(self) -> None:
        coordinates = checked_coordinates(self._coordinates())
        require_inside(coordinates, as_columns(coordinates), tuple(self.spatial_shape))

    def _check_sites(self) -> None:
        """Making a map does, so any of these very sites will do."""
        known = [*self._latest.values(), *[keyed.neighbors for keyed in self.indice_dict.values()]]
        if not any(map(self._fits, known)):
            ones = [1] * len(self.spatial_shape)
            self._submanifold_map(ones, ones)
