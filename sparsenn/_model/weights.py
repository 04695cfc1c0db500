"""A graph's constants. One that only products read is held only packed."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._ops.frozen.phases import PhasedWeight
from .._ops.frozen.weights import PackedWeight, Precision, is_worth_compressing
from .._runtime.threads import recording
from .._storage.sampling import count_nonzeros
from .types import FLOAT32, Array

_numbers = itertools.count()


class Packing(NamedTuple):
    """How a product wants its weight."""

    is_flipped: bool = False  # the matrix is given as (inputs, outputs)
    groups: int = 1
    transposed_stride: tuple[int, ...] = ()  # of a transposed convolution
    precision: Precision = "float32"


class _Packed(NamedTuple):
    """A weight's place in a packed one, which may stack several along their outputs."""

    whole: PackedWeight | PhasedWeight
    first_output: int
    is_flipped: bool


class Weight:
    """Values that never change. The array that it is given must not be written to afterwards."""

    def __init__(self, values: Array) -> None:
        values = np.asarray(values)
        is_usable = values.flags.aligned and all(stride >= 0 for stride in values.strides)
        self.number = next(_numbers)
        self.shape: tuple[int, ...] = values.shape
        self.dtype = values.dtype
        self.size = math.prod(values.shape)
        self._plain: Array | None = values if is_usable else values.copy()
        self._keeps_plain = False
        self._packed: dict[tuple[tuple[int, ...], Packing], _Packed] = {}  # by the weights that are stacked

    @property
    def is_plain(self) -> bool:
        """Whether `values` needn't unpack it."""
        return self._plain is not None

    @cached_property
    def is_pruned(self) -> bool:
        """Whether a product would hold only its nonzeros."""
        return is_worth_compressing(count_nonzeros(self.values()), self.size)

    def values(self, *, keep: bool = False) -> Array:
        """Return the values, unpacked if need be. With `keep`, they stay plain from now on, beside any packed form."""
        plain = self._plain
        if plain is None:
            packed = next(iter(self._packed.values()))
            rows = packed.whole.rows(packed.first_output + np.arange(self.shape[1 if packed.is_flipped else 0]))
            plain = rows.reshape(self.shape[::-1]).T if packed.is_flipped else rows.reshape(self.shape)
        if keep:
            self._keeps_plain = True
            self._plain = plain
        return plain

    def rows(self, numbers: Array) -> Array:
        """Return `values()[numbers]`, for numbers in range. If it can, it unpacks no other row."""
        packed = next(iter(self._packed.values()), None)
        if self._plain is not None or packed is None or packed.is_flipped:
            picked: Array = self.values(keep=True)[numbers]
            return picked
        return packed.whole.rows(packed.first_output + numbers).reshape(len(numbers), *self.shape[1:])

    @staticmethod
    def pack(weights: Sequence["Weight"], packing: Packing) -> PackedWeight | PhasedWeight:
        """Pack weights as one, stacked along their outputs, unless that has been done. Let their plain values go."""
        key = (tuple([weight.number for weight in weights]), packing)
        if all(key in weight._packed for weight in weights):
            return weights[0]._packed[key].whole

        arrays = [weight.values().T if packing.is_flipped else weight.values() for weight in weights]
        whole = _packed(arrays[0] if len(arrays) == 1 else np.concatenate(arrays), packing)
        first_output = 0
        for weight, array in zip(weights, arrays, strict=True):
            weight._packed[key] = _Packed(whole, first_output, packing.is_flipped)
            first_output += len(array)
            if not weight._keeps_plain:
                weight._plain = None
        return whole


def _packed(values: Array, packing: Packing) -> PackedWeight | PhasedWeight:
    shape = values.shape if values.ndim > 2 else (*values.shape, 1)  # a linear layer has one tap
    with recording(None):
        if packing.transposed_stride:
            return PhasedWeight.of(
                values, shape, packing.groups, FLOAT32, channels_last=True, stride=packing.transposed_stride
            )
        return PackedWeight.of(values, shape, packing.groups, FLOAT32, channels_last=True, precision=packing.precision)
