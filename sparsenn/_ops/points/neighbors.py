"""`neighbor_map`, and the map that it returns."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from sparsenn_kernels.points.pairs import Pairs
from sparsenn_kernels.points.search import BIAS
from sparsenn_kernels.windows import Slide

from ..._arguments import flag, integer
from ..._planning.public import name_error
from ..._runtime.memory import require_memory
from ..._storage.sparse import Array, Shape
from ..windows import Sizes, is_sequence, per_axis
from .pairing import spreading_pairs, submanifold_pairs
from .sites import Side, checked_coordinates, given_side

_SITE_BYTES = 224  # while sorting and searching


class Options(NamedTuple):
    """Checked, with a value for each axis. A pickle holds these."""

    kernel_size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    spatial_shape: Shape | None
    submanifold: bool


def _options(axes: int, sizes: tuple[Any, ...], spatial_shape: Any, submanifold: Any) -> Options:
    kernel, stride, padding, dilation = (
        tuple([integer(name, size, int(name != "padding"), BIAS - 1) for size in per_axis(name, value, axes)])
        for name, value in zip(Options._fields, sizes, strict=False)
    )
    if spatial_shape is not None:
        if not is_sequence(spatial_shape) or len(spatial_shape) != axes:
            raise ValueError(
                f"spatial_shape must have a size for each of the {axes} axes that follow the sample in a row of "
                f"coordinates, got {spatial_shape!r}"
            )
        spatial_shape = tuple([integer("spatial_shape", size, 0, 1 << 62) for size in spatial_shape])
    if not flag("submanifold", submanifold):
        if spatial_shape is None:
            raise ValueError("spatial_shape is needed, unless submanifold=True; pass coordinates[:, 1:].max(0) + 1")
    elif set(stride) != {1} or any(padding):
        raise ValueError(
            f"a submanifold map keeps its sites, so it has no stride or padding, got {stride} and {padding}; "
            "leave them out"
        )
    elif not all(size % 2 for size in kernel):
        raise ValueError(f"a submanifold map's kernel is centred, so kernel_size must be odd, got {kernel}")
    return Options(kernel, stride, padding, dilation, spatial_shape, bool(submanifold))


def _slides(options: Options) -> list[Slide]:
    slides = []
    for axis, (kernel, stride, padding, dilation) in enumerate(zip(*options[:4], strict=True)):
        reach = (kernel - 1) * dilation
        if options.spatial_shape is None or options.submanifold:
            slides.append(Slide(0, 0, kernel, 1, reach // 2, dilation))
            continue
        size = options.spatial_shape[axis]
        if (windows := (size + 2 * padding - reach - 1) // stride + 1) < 1:
            raise ValueError(
                f"kernel_size={kernel}, padding={padding} and dilation={dilation} leave no window on an axis of "
                f"length {size}; use a smaller kernel or more padding"
            )
        slides.append(Slide(size, windows, kernel, stride, padding, dilation))
    return slides


class NeighborMap:
    """Which input rows each output row reads, made by `neighbor_map`. Many layers and threads may share it.

    >>> import sparsenn
    >>> sparsenn.neighbor_map([[0, 7], [0, 2], [0, 1]], 3, stride=2, spatial_shape=[8]).transposed()
    NeighborMap(2 sites to 3, 3 pairs, kernel_size=(3,))
    """

    __module__ = "sparsenn"  # by which a pickle names it

    def __init__(self, coordinates: Array, options: Options) -> None:
        self._options, self._is_transposed = options, False
        slides, taps, sites = _slides(options), math.prod(options.kernel_size), len(coordinates)
        require_memory(f"a map of {sites} sites and {taps} taps", sites * _SITE_BYTES + taps * (128 + sites / 64))
        self._inputs, ordered = given_side(coordinates, options.spatial_shape)
        if options.submanifold:
            self._outputs: Side = self._inputs
            self._ranks, self._lists = submanifold_pairs(ordered, slides)
        else:
            self._outputs, self._ranks, self._lists = spreading_pairs(self._inputs, ordered, slides)

    @property
    def coordinates(self) -> Array:
        """The output's sites, `(sites, 1 + D)`, as read-only int32."""
        return self._outputs.coordinates.view()

    @property
    def spatial_shape(self) -> Shape | None:
        """The output's. It is None for a submanifold map that was given none."""
        return self._outputs.spatial_shape

    def transposed(self) -> "NeighborMap":
        """The map that leads back to the input's rows, with the same taps, unflipped. It copies no pairs."""
        back = object.__new__(NeighborMap)
        vars(back).update(vars(self))
        back._inputs, back._outputs, back._is_transposed = self._outputs, self._inputs, not self._is_transposed
        back._lists = self._lists.take([1, 0, 2], axis=1)
        return back

    @property
    def _pairs(self) -> Pairs:
        return Pairs(self._ranks, self._lists, len(self._lists), len(self._outputs.rows))

    @property
    def _sizes(self) -> tuple[int, int, int, Shape]:
        """What a plan may know: the input sites, the output sites, the pairs and the kernel."""
        return len(self._inputs.rows), len(self._outputs.rows), int(self._lists[:, 2].sum()), self._options.kernel_size

    def __repr__(self) -> str:
        return "NeighborMap({} sites to {}, {} pairs, kernel_size={})".format(*self._sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored format: `neighbor_map`'s arguments, from which loading makes the map again."""
        if self._is_transposed:
            return NeighborMap.transposed, (self.transposed(),)
        return partial(neighbor_map, **self._options._asdict()), (self._inputs.coordinates,)


def neighbor_map(
    coordinates: Any,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    spatial_shape: Sequence[int] | None = None,
    submanifold: bool = False,
) -> NeighborMap:
    """Find which input rows each output row of `sparse_conv` reads.

    `coordinates` are integers, `(sites, 1 + D)`: the sample, and then one to three axes. With `submanifold`, the
    output sites are the input's, in their order. Otherwise they are all those that read an input site, sorted.

    >>> import sparsenn
    >>> sparsenn.neighbor_map([[0, 7], [0, 2], [0, 1]], 3, stride=2, spatial_shape=[8]).coordinates
    array([[0, 0],
           [0, 1]], dtype=int32)
    """
    try:
        sites = checked_coordinates(coordinates)
        sizes = (kernel_size, stride, padding, dilation)
        return NeighborMap(sites, _options(sites.shape[1] - 1, sizes, spatial_shape, submanifold))
    except (ValueError, TypeError, MemoryError) as error:
        name_error("neighbor_map", error)
        raise


neighbor_map.__module__ = NeighborMap.transposed.__module__ = "sparsenn"  # by which a pickle names them
