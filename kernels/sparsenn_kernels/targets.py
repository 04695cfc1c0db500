"""What is tuned by CPU, in one table."""

from typing import NamedTuple

from .lang import target


class Tuning(NamedTuple):
    registers: int  # vector registers
    tile_rows: int  # mr of a dense product's register tile, which with its operands fills the registers
    tile_registers: int  # its nr, in registers
    skip_registers: int  # the sums that a zero-skipping product holds
    panel_bytes: int  # what stays in the first-level cache beside the data that streams past it
    block_bytes: int  # the same for the second level
    smallest_kc: int = 128  # the depth over which a microkernel's call and its stores are spread
    weight_block_bytes: int = 128 << 10  # of one block of the depth. The next block and the rows share the L2 cache
    adds_pairs: bool = True  # one instruction multiplies int16s and adds the neighbouring products
    is_depth_unrolled: bool = True  # on Arm, LLVM would pair two steps' loads and spill the tile's sums


_AVX512 = Tuning(
    registers=32, tile_rows=6, tile_registers=4, skip_registers=12, panel_bytes=32 << 10, block_bytes=512 << 10
)
_AVX2 = _AVX512._replace(registers=16, tile_registers=2, panel_bytes=24 << 10, block_bytes=256 << 10, smallest_kc=256)
_SSE = _AVX2._replace(tile_rows=4, block_bytes=128 << 10, smallest_kc=128, weight_block_bytes=32 << 10)
_ARM = _AVX512._replace(adds_pairs=False, is_depth_unrolled=False)
_BY_SHAPE = {(64, 32): _AVX512, (32, 16): _AVX2, (16, 32): _ARM, (16, 16): _SSE}  # a register's bytes, and their number


def tuning() -> Tuning:
    width = target.vector_bytes()
    is_arm = target.cpu()[0].startswith(("aarch64", "arm64"))
    return _BY_SHAPE[width, 32 if width == 64 or (is_arm and width == 16) else 16]
