"""The convolutions. Their weight is `(out, *kernel, in)`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..._arguments import integer
from ..._ops.points import NeighborMap
from ..._ops.windows import Sizes, per_axis
from ..._planning.public import name_error
from .._context import never_compiled
from .._routing import apply_eagerly, given
from ._tensor import KeyedMap, SparseConvTensor
from .modules import SparseModule

__all__ = ["SparseConvolution"]
__all__ += [f"{kind}Conv{axes}d" for kind in ("SubM", "Sparse", "SparseInverse") for axes in (1, 2, 3)]
_VOXEL_COUNT = "max_num_voxels_during_training"


class SparseConvolution(SparseModule):
    """The base of every layer. `algo`, `fp32_accum` and `large_kernel_fast_algo` only matter on a GPU."""

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Sizes = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Any = None,
        algo: Any = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(name)
        if groups != 1 or transposed:
            raise ValueError(
                f"{type(self).__name__}: groups must be 1 and transposed False, got {groups} and {transposed}"
            )
        self.ndim, self.in_channels, self.out_channels = integer("ndim", ndim, 1, 3), in_channels, out_channels
        self.kernel_size, self.stride = self._sizes("kernel_size", kernel_size), self._sizes("stride", stride)
        self.padding, self.dilation = self._sizes("padding", padding, 0), self._sizes("dilation", dilation)
        self.groups, self.subm, self.transposed, self.inverse = groups, subm, transposed, inverse
        self.indice_key = indice_key
        self.conv1x1 = max(self.kernel_size) == 1 and (subm or max(self.stride) == 1)
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError(f"{type(self).__name__}: with kernel 1 and stride 1, padding must be 0, got {padding}")

        if record_voxel_count and not subm and not inverse:
            self.register_buffer(_VOXEL_COUNT, torch.zeros(1, dtype=torch.int32, device=device))
        self.weight = nn.Parameter(
            torch.empty(out_channels, *self.kernel_size, in_channels, device=device, dtype=dtype)
        )
        self.bias = nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        self.reset_parameters()

    def _sizes(self, name: str, value: Any, least: int = 1) -> list[int]:
        return [integer(f"{type(self).__name__}: {name}", size, least) for size in per_axis(name, value, self.ndim)]

    def reset_parameters(self) -> None:
        """As PyTorch starts its dense convolutions."""
        bound = max(self.in_channels * math.prod(self.kernel_size), 1) ** -0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if _VOXEL_COUNT in self._buffers:  # a checkpoint may lack it
            state_dict.setdefault(prefix + _VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        settings = [
            f"{name}={vars(self)[name]!r}" for name in ("kernel_size", "stride", "padding", "dilation", "indice_key")
        ]
        return ", ".join([f"{self.in_channels}, {self.out_channels}", *settings, f"bias={self.bias is not None}"])

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"indice_key={self.indice_key!r} {cause}")

    def _shared_map(self, input: SparseConvTensor, keyed: KeyedMap | None) -> tuple[NeighborMap, Tensor]:
        """With the output's indices."""
        if keyed is None:
            raise self._refusal("names no earlier layer's map; give that layer the same key")
        known = keyed.neighbors
        options = known._options
        if not (self.subm or self.inverse) or options.submanifold != bool(self.subm):
            raise self._refusal("is taken; only submanifold layers share a key, or a SparseConv and its inverse")
        dilation = tuple(self.dilation) if self.subm else options.dilation
        if (options.kernel_size, options.dilation) != (tuple(self.kernel_size), dilation):
            raise self._refusal(
                f"is for kernel_size={options.kernel_size} and dilation={options.dilation}; use another key"
            )
        if (len(known.coordinates), known.spatial_shape) != (len(input.indices), tuple(input.spatial_shape)):
            raise self._refusal(
                f"is for {len(known.coordinates)} sites in shape {known.spatial_shape}, "
                f"got {len(input.indices)} in {input.spatial_shape}"
            )
        input._check_sites()
        return (known, keyed.output_indices) if self.subm else (known.transposed(), keyed.input_indices)

    def _own_map(self, input: SparseConvTensor) -> tuple[NeighborMap, Tensor]:
        if self.subm:
            return input._submanifold_map(self.kernel_size, self.dilation), input.indices
        neighbors = input._new_map(self.kernel_size, stride=self.stride, padding=self.padding, dilation=self.dilation)
        return neighbors, torch.from_numpy(neighbors.coordinates.copy())

    def _convolve(self, input: SparseConvTensor) -> SparseConvTensor:
        keyed, maps = input.find_indice_pair(self.indice_key), dict(input.indice_dict)
        neighbors, indices = self._shared_map(input, keyed) if keyed or self.inverse else self._own_map(input)
        if keyed is None and self.indice_key is not None:
            maps[self.indice_key] = KeyedMap(neighbors, input.indices, indices)

        tensors = given({"x": input.features, "weight": self.weight.movedim(-1, 1)}, bias=self.bias)
        output = input.replace_feature(apply_eagerly("sparse_conv", tensors, {"neighbors": neighbors}))
        output.indices, output.indice_dict, output.spatial_shape = indices, maps, list(neighbors.spatial_shape or ())
        if (count := self._buffers.get(_VOXEL_COUNT)) is not None:
            count.clamp_(min=len(output.indices))
        return output

    def _multiply(self, input: SparseConvTensor) -> SparseConvTensor:
        """Multiply each row by the weight. As in spconv, sites may repeat.

        spconv reads such a weight's memory as `(in, out)`, and published checkpoints depend on that.
        """
        input._check_range()
        matrix = self.weight.reshape(self.in_channels, self.out_channels)
        tensors = given({"x": input.features, "weight": matrix.T}, bias=self.bias)
        return input.replace_feature(apply_eagerly("linear", tensors, {}))

    @never_compiled
    def forward(self, input: Any, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        if not isinstance(input, SparseConvTensor):
            kind = f"{type(input).__module__}.{type(input).__name__}"
            raise TypeError(
                f"{type(self).__name__}: input must be sparsenn.torch.spconv's SparseConvTensor, got {kind}"
            )
        if (len(input.spatial_shape), *input.features.shape[1:]) != (self.ndim, self.in_channels):
            raise ValueError(
                f"{type(self).__name__}: it takes {self.ndim} axes and {self.in_channels} channels, got "
                f"spatial_shape={input.spatial_shape} and features of shape {tuple(input.features.shape)}"
            )
        try:
            output = self._multiply(input) if self.conv1x1 else self._convolve(input)
        except (ValueError, TypeError) as error:
            name_error(type(self).__name__, error)
            raise
        return output if add_input is None or self.conv1x1 else output + add_input  # as spconv does


class _SubMConv(SparseConvolution):
    """It keeps its input's sites, and ignores its stride and padding."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: Any = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = (self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation)
        super().__init__(*sizes, groups, bias, subm=True, indice_key=indice_key, name=name)


class _SparseConv(SparseConvolution):
    """Its output has every site that reads one of the input's, sorted."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: Any = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = (self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation)
        super().__init__(*sizes, groups, bias, indice_key=indice_key, record_voxel_count=record_voxel_count, name=name)


class _SparseInverseConv(SparseConvolution):
    """It runs the map of `indice_key` backwards, to the rows that the layer which made it was given."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        indice_key: Any,
        bias: bool = True,
        algo: Any = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = (self.ndim, in_channels, out_channels, kernel_size)
        super().__init__(*sizes, bias=bias, inverse=True, indice_key=indice_key, name=name)


class SubMConv1d(_SubMConv):
    ndim = 1


class SubMConv2d(_SubMConv):
    ndim = 2


class SubMConv3d(_SubMConv):
    ndim = 3


class SparseConv1d(_SparseConv):
    ndim = 1


class SparseConv2d(_SparseConv):
    ndim = 2


class SparseConv3d(_SparseConv):
    ndim = 3


class SparseInverseConv1d(_SparseInverseConv):
    ndim = 1


class SparseInverseConv2d(_SparseInverseConv):
    ndim = 2


class SparseInverseConv3d(_SparseInverseConv):
    ndim = 3
