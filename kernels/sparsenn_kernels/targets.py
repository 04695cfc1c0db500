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
    is_depth_unrolled: bool = True  # on Arm, LLVM would pair two steps' loads and spill the tile's sums


_BY_SHAPE = {  # by the bytes of a register, and their number
    (64, 32): Tuning(32, 6, 4, 12, 32 << 10, 512 << 10),  # AVX-512
    (32, 16): Tuning(16, 6, 2, 12, 24 << 10, 256 << 10),  # AVX2
    (16, 32): Tuning(32, 6, 4, 12, 32 << 10, 512 << 10, is_depth_unrolled=False),  # Arm
    (16, 16): Tuning(16, 4, 2, 12, 24 << 10, 128 << 10),  # SSE
}


def tuning() -> Tuning:
    width = target.vector_bytes()
    is_arm = target.cpu()[0].startswith(("aarch64", "arm64"))
    return _BY_SHAPE[width, 32 if width == 64 or (is_arm and width == 16) else 16]
