"""The dense path of average pool. Each function prepares the work on so many contiguous planes, and returns it."""

from sparsenn_kernels.pool import spreading
from sparsenn_kernels.pool.dense import avg_pool_dense_forward
from sparsenn_kernels.pool.divisors import Divisors
from sparsenn_kernels.pool.geometry import Geometry
from sparsenn_kernels.pool.interleaved import avg_pool_interleaved_forward
from sparsenn_kernels.pool.interleaved_backward import avg_pool_interleaved_long_backward, pool_interleaved_backward
from sparsenn_kernels.windows import Slide

from ..._planning.costs import Work
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import Launch, kernel_threads, per_thread
from ..._storage.operands import DType
from ..._storage.sparse import Array
from .bands import bands_of
from .geometry import geometry_of, most_cells, most_cells_along
from .methods import LONGEST_FLOAT32_SUM, Run, Traversal, as_runs, channel_lanes, like, method_argument, sum_type


def forward(
    dtype: DType, divisors: Divisors, traversal: Traversal, geometry: Geometry, planes: int, seconds: float
) -> Run:
    """`run(x, y)`."""
    argument = method_argument(traversal, geometry, dtype.itemsize, planes)
    sites = planes * geometry.windows // geometry.channels
    if traversal.name == "interleaved":
        across, sums = Launch(avg_pool_interleaved_forward, sites, seconds), like(sum_type(dtype, most_cells(geometry)))
        return lambda x, y: across((x, y, geometry, sums, argument, divisors))
    launch = Launch(avg_pool_dense_forward, sites, seconds)
    if not traversal.buffer_size:
        kind = like(dtype)
        return lambda x, y: launch((x, y, geometry, argument, kind, divisors))
    layers, lines, columns = map(most_cells_along, geometry[:3])
    wide = sum_type(dtype, layers * lines + columns)  # the lines are summed first, then the columns

    def run(x: Array, y: Array) -> None:
        threads = kernel_threads(seconds)
        launch((x, y, geometry, argument, per_thread(traversal.buffer_size, wide, threads), divisors), threads)

    return run


def _as_one_line(geometry: Geometry, divisors: Divisors) -> Geometry:
    """Windows that span the inner axes need no loop over those."""
    runs = as_runs(geometry)
    if runs is None or not divisors.uniform:
        return geometry
    return geometry_of([Slide(geometry.cells, geometry.windows, runs.length, runs.stride, 0, 1)], 1)


def spreading_work(geometry: Geometry, divisors: Divisors, planes: int) -> Work:
    geometry = _as_one_line(geometry, divisors)
    width, lines = geometry.width, planes * geometry.cells / geometry.width.size
    along = min(width.windows, -(-width.kernel // width.stride))  # windows of one line over a cell
    work = {"lines": lines, "folded": lines * geometry.overlap / along * width.windows}
    if spreading.margin_for(width):
        return work | {"spread": lines * along * width.size}
    stretches = lines * min(2 * width.windows, width.size)
    return work | {"stretches": stretches, "stretch_terms": stretches * along}


def by_spreading(geometry: Geometry, dtype: DType, divisors: Divisors, planes: int, seconds: float) -> Run:
    """`run(dy, dx)`, for channels first."""
    geometry = _as_one_line(geometry, divisors)
    width = geometry.width
    blocks = planes * geometry.cells // width.size * -(-width.size // spreading.BLOCK_CELLS)
    launch, wide = Launch(spreading.avg_pool_dense_backward, blocks, seconds), sum_type(dtype, geometry.overlap)
    size, margin = spreading.workspace_for(width), spreading.margin_for(width)

    def run(dy: Array, dx: Array) -> None:
        threads = kernel_threads(seconds)
        launch((dy, dx, geometry, divisors, per_thread(size, wide, threads), margin), threads)

    return run


def spreading_bytes(geometry: Geometry, divisors: Divisors) -> int:
    return 8 * spreading.workspace_for(_as_one_line(geometry, divisors).width) * get_num_threads()


def by_channels(geometry: Geometry, dtype: DType, divisors: Divisors, planes: int, seconds: float) -> Run:
    """`run(dy, dx)`, for channels last."""
    lanes = channel_lanes(geometry, dtype.itemsize)
    if geometry.overlap > LONGEST_FLOAT32_SUM:  # in float64 too, since a band might take too long for Ctrl-C
        sites, sums = planes * geometry.cells // geometry.channels, like(sum_type(dtype, geometry.overlap))
        gather = Launch(avg_pool_interleaved_long_backward, sites, seconds)
        return lambda dy, dx: gather((dy, dx, geometry, sums, lanes, divisors))
    bands = bands_of(geometry)
    launch = Launch(pool_interleaved_backward, planes * bands.per_plane, seconds)
    return lambda dy, dx: launch((dy, divisors, dx, geometry, bands, lanes))
