"""Chooses the layout of packed weights, and packs them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.conv.geometry import Gather, taps_of
from sparsenn_kernels.conv.packing import Packing, pack_weights
from sparsenn_kernels.lang.memory import CACHE_LINE
from sparsenn_kernels.targets import tuning

from ..._planning.costs import Work, price_steps
from ..._planning.dispatch import NeedsDensePath
from ..._runtime.threads import Launch
from ..._storage.operands import DType
from ..._storage.sparse import Array
from ..products.corrupt import CORRUPT_WEIGHT
from ..products.panels import ceil_divide, copy_work, evenly, lanes_for, round_up

_CHUNK_REGISTERS = 8


class Packer(NamedTuple):
    """Turns a weight into what a kernel reads, at this cost."""

    work: Work
    nbytes: int
    pack: Callable[[Any], Any]


NO_PACKING = Packer({}, 0, lambda weight: weight)


def from_cache_line(array: Array) -> Array:
    """Return a 1-D array from its first cache line on, which is where kernels start to use it."""
    return array[-array.ctypes.data % CACHE_LINE // array.itemsize :]


def chunk_outputs(dtype: DType) -> int:
    """Return the usual width of a chunk: one panel for `by_rows`, and a few register tiles for `by_lists`."""
    return _CHUNK_REGISTERS * lanes_for(dtype)


def packing_of(gather: Gather, dtype: DType, widest: int = 0) -> Packing:
    """Return a layout in equal chunks of at most `widest` outputs, which by default is `chunk_outputs`."""
    lanes = lanes_for(dtype)
    outputs = gather.channels.outputs
    chunk = min(round_up(outputs, lanes), round_up(widest, lanes) or chunk_outputs(dtype))
    return Packing(
        unit=1 << chunk.bit_length(),  # more than a chunk, so the last one is padded in full
        spread=1,
        depth=taps_of(gather) * gather.channels.inputs,
        chunk=chunk,
        chunks=ceil_divide(outputs, chunk),
        strip=chunk,
    )


def microkernel_packing(gather: Gather, dtype: DType) -> Packing:
    """Return a layout for `by_lists` alone. Its chunks are single strips, which a microkernel reads as one stream."""
    lanes = lanes_for(dtype)
    return packing_of(gather, dtype, widest=evenly(gather.channels.outputs, tuning().tile_registers * lanes, lanes))


def packing_work(gather: Gather, dtype: DType) -> Work:
    """Return the work of packing a gather's weight once."""
    channels = gather.channels
    return copy_work(
        cells=channels.groups * taps_of(gather) * channels.inputs * channels.outputs,
        dtype=dtype,
        target_steps=(0, 1),
        source_steps=(channels.input_step, channels.output_step),
        sides=(channels.inputs, min(channels.outputs, lanes_for(dtype))),
    )


def packer(gather: Gather, packing: Packing, dtype: DType, *, checks_weight: bool = False) -> Packer:
    """Return the packer for a weight that lies as `gather` says. If it `checks_weight`, it refuses a corrupt one."""
    padded_outputs = gather.channels.groups * packing.chunks * packing.chunk
    size = padded_outputs * packing.depth * packing.spread
    work = packing_work(gather, dtype)
    launch = Launch(pack_weights, padded_outputs // lanes_for(dtype), price_steps(work))

    def pack(weight: Array) -> Array:
        packed = np.empty(size + CACHE_LINE, dtype)
        non_finite = np.zeros(1, np.int64)
        launch((gather, weight, packed, packing, non_finite))
        if checks_weight and non_finite[0]:
            raise NeedsDensePath(CORRUPT_WEIGHT)
        return packed

    return Packer(work, size * dtype.itemsize, pack)
