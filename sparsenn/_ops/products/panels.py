"""The shapes of panels, and the work of multiplying by them. Every dense-storage product is priced here."""

import math
from typing import NamedTuple

from sparsenn_kernels.lang.target import vector_bytes
from sparsenn_kernels.products.panels import WORD, panel_loops
from sparsenn_kernels.targets import tuning

from ..._planning.costs import Model, Work
from ..._storage.operands import DType
from ..._storage.sparse import Array
from ..drivers.routes import scaled

# A product is one register's multiply-add, a step one value of the left operand meeting one panel, and a sum one
# register added to memory. A word is up to 64 values, and is busy if any is nonzero.
TILES = Model("product/tiles", overhead=8e-6, jobs=5e-7, products=1.05e-10, steps=4e-11, sums=3e-10)
SKIPPING = Model(
    "product/skipping", overhead=1e-5, jobs=5e-7, products=1.3e-10, steps=3e-10, sums=5e-10, words=2e-9, busy_words=4e-9
)
WANTED_JOBS = 8  # where their number affects rounding, it can't follow the thread count
SMALLEST_JOB = 1 << 17  # products
_DEEPEST = 512
_LONGEST_SUM = 1 << 15
_MOST_PARTS = 256
_PARTS_BYTES = 1 << 25


def ceil_divide(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, unit: int) -> int:
    return ceil_divide(size, unit) * unit


def evenly(size: int, most: int, unit: int = 1) -> int:
    """Return the step, in whole units, that cuts `size` into the fewest even pieces of at most about `most`."""
    return round_up(ceil_divide(size, ceil_divide(size, max(most // unit, 1) * unit)), unit)


def lanes_for(dtype: DType) -> int:
    return vector_bytes() // dtype.itemsize


def block_cells(dtype: DType) -> int:
    """Return how many elements stay in the L2 cache."""
    return tuning().block_bytes // dtype.itemsize


def _panel_depth(width: int, dtype: DType) -> int:
    words = tuning().panel_bytes // dtype.itemsize // width // WORD
    return min(max(words, 1) * WORD, _DEEPEST)


class Paneling(NamedTuple):
    """How a product's columns and depth are cut into panels."""

    skips: bool
    lanes: int
    unit: int  # columns are padded to a multiple of this
    columns: int
    width: int
    depth: int  # the most that a panel has room for
    is_one_word: bool  # no panel has more than one segment

    @classmethod
    def of(cls, columns: int, dtype: DType, *, skips: bool) -> "Paneling":
        """Return the best panels for a product of so many columns."""
        lanes = lanes_for(dtype)
        if not skips:
            return cls.dense(columns, min(round_up(columns, lanes), tuning().tile_registers * lanes), dtype)
        unit = 2 * lanes
        most = tuning().skip_registers * lanes
        widest = min(tuning().panel_bytes // dtype.itemsize // WORD, most)  # a word's rows must fit the L1 cache
        if round_up(columns, unit) == widest + unit <= most:  # though a slight excess beats cutting in two
            widest += unit
        return cls.skipping(unit, columns, evenly(columns, widest, unit), dtype)

    @classmethod
    def dense(cls, columns: int, width: int, dtype: DType) -> "Paneling":
        lanes = lanes_for(dtype)
        return cls(
            skips=False,
            lanes=lanes,
            unit=lanes,
            columns=round_up(columns, lanes),
            width=width,
            depth=_panel_depth(width, dtype),
            is_one_word=False,
        )

    @classmethod
    def skipping(cls, unit: int, columns: int, width: int, dtype: DType) -> "Paneling":
        lanes = lanes_for(dtype)
        depth = WORD if width >= 4 * lanes else _panel_depth(width, dtype)  # the loop for one word is the leanest
        return cls(
            skips=True,
            lanes=lanes,
            unit=unit,
            columns=round_up(columns, unit),
            width=width,
            depth=depth,
            is_one_word=depth == WORD,
        )

    @property
    def model(self) -> Model:
        return SKIPPING if self.skips else TILES

    @property
    def path(self) -> str:
        return "sparse" if self.skips else "dense"

    def loops(self, dtype: DType, density: float, *all_columns: int) -> Array:
        """Return the inner loops for products of so many columns, whose left operand has this density."""
        padded = [round_up(columns, self.unit) for columns in all_columns]
        widths = [width for columns in padded for width in (min(columns, self.width), columns % self.width)]
        return panel_loops(dtype, widths, skips=self.skips, is_one_word=self.is_one_word, density=density)

    def work(self, rows: float, depth: float, density: float, run: float = math.inf) -> Work:
        """Return the work of multiplying a (rows, depth) left operand, whose depth is contiguous in runs of `run`."""
        registers = self.columns / self.lanes
        strips = ceil_divide(self.columns, self.width)
        panels = -(-depth // self.depth)
        if not self.skips:
            return {
                "products": rows * depth * registers,
                "steps": rows * depth * strips,
                "sums": rows * panels * registers,
            }
        run = min(run, depth)
        nonzeros = rows * depth * density
        words = rows * depth / run * math.ceil(run / WORD)
        return {
            "products": nonzeros * registers,
            "steps": nonzeros * strips,
            "sums": rows * panels * registers * -math.expm1(-density * depth / panels),
            "words": words * strips,
            "busy_words": words * strips * -math.expm1(-nonzeros / words),
        }


def copy_work(
    cells: float, dtype: DType, target_steps: tuple[int, int], source_steps: tuple[int, int], sides: tuple[int, int]
) -> Work:
    """Return the work of copying so many cells with `copy_matrix`, in matrices of about these sides."""
    lanes = lanes_for(dtype)
    for axis in (1, 0):
        if target_steps[axis] == source_steps[axis] == 1 and sides[axis] > 1:
            return {"moved": scaled(dtype, cells), "moved_runs": cells / sides[axis]}
    if 1 in target_steps and 1 in source_steps and 4 * min(sides) > lanes:
        return {"turned": scaled(dtype, cells) * math.prod([round_up(side, lanes) / side for side in sides])}
    return {"picked": cells}


def parts_for(jobs: int, most: int, terms: int, products: float, result_bytes: int) -> int:
    """Return how many partial sums, at `most`, a sum of so many terms needs: for the threads, and for accuracy."""
    for_threads = min(WANTED_JOBS // jobs, int(products / jobs / max(SMALLEST_JOB, 8 * result_bytes)))
    for_accuracy = min(terms // _LONGEST_SUM, _MOST_PARTS, _PARTS_BYTES // result_bytes)
    parts = max(min(max(for_threads, for_accuracy), most), 1)
    return max(parts - parts % 2, 1)  # even, for two threads
