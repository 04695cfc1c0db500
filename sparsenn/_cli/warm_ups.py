"""What `sparsenn compile` runs besides each op's own samples, when no op is named.

To cover something that isn't an op, add a function of the dtype to `WARM_UPS`. Each is a job for one process.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from sparsenn_kernels.targets import tuning

from .._model import warm_up as model_warm_up
from .._ops.frozen.layer import ACTIVATIONS, freeze
from .._ops.graphs import edge_map
from .._ops.graphs.gatv2 import gatv2_scores, gatv2_scores_backward
from .._ops.points import neighbor_map
from .._ops.products.panels import lanes_for
from .._ops.sampling import as_rows, normal, random_csr
from .._planning.dispatch import ForcedRoute
from .._planning.spec import SPECS, Arguments, Op
from .._storage.operands import DType
from .._storage.sparse import Shape
from .._tools.estimates import quote
from .._tools.vjp import vjp

_LONGEST_CALL_SECONDS = 0.2  # a route that would take longer on a sample is one that "auto" rarely takes
_ACTIVATION_DENSITIES = (1.0, 0.5, 0.2, 0.05)
_SCATTERED_EDGES = 1 << 17  # enough that the gradient of added scores is scattered, not gathered by node


def run_each_route(op: Op, given: Arguments) -> None:
    """Which route "auto" takes depends on the CPU, the threads and the calibration, so all are compiled."""
    op(**given)
    skipping = quote(op, **given, path="sparse").methods  # which "auto" doesn't consider for a small sample
    for method, seconds in (skipping | quote(op, **given).methods).items():
        if seconds < _LONGEST_CALL_SECONDS:
            op(**given, path=ForcedRoute(method))


def with_wide_indices(given: Arguments) -> Arguments:
    """SciPy keeps 64-bit indices if it is given them, and they have kernels of their own."""

    def widened(x: Any) -> Any:
        return scipy.sparse.csr_array((x.data, x.indices.astype(np.int64), x.indptr.astype(np.int64)), x.shape)

    return given | {name: widened(x) for name, x in given.items() if isinstance(x, scipy.sparse.csr_array)}


def _activations(shape: Shape, density: float, dtype: DType) -> Any:
    return random_csr(*as_rows(shape), density, dtype).toarray().reshape(shape)


def _layer(name: str, x_shape: Shape, weight_shape: Shape, dtype: DType, **options: Any) -> None:
    """A product's kernels are specialised to the layer's widths, which the ops' samples cover only in part."""
    spec, weight = SPECS[name], normal(weight_shape, dtype)
    for density in _ACTIVATION_DENSITIES:
        given = {"x": _activations(x_shape, density, dtype), "weight": weight, **options}
        run_each_route(spec.forward, given | {"bias": normal(weight_shape[:1], dtype)})
        dy = _activations(spec.shape(given), density, dtype)
        for unwanted in ("need_dx", "need_dweight"):  # each product has its own routes
            run_each_route(spec.backward, given | {"dy": dy, unwanted: False})


def _strip_widths(dtype: DType) -> list[int]:
    """Each has loops of its own, and a layer of any width is cut into these."""
    return [registers * lanes_for(dtype) for registers in range(1, tuning().skip_registers + 1)]


def _image_layers(dtype: DType) -> None:
    """LeNet's, and the README's convolution."""
    _layer("conv2d", (64, 28, 28, 1), (32, 1, 5, 5), dtype, padding=2, channels_last=True)
    _layer("conv2d", (64, 14, 14, 32), (64, 32, 5, 5), dtype, padding=2, channels_last=True)
    _layer("conv2d", (2, 28, 28, 128), (128, 128, 3, 3), dtype, padding=1, channels_last=True)
    _layer("linear", (64, 3136), (512, 3136), dtype)
    _layer("linear", (64, 512), (10, 512), dtype)


def _narrow_layers(dtype: DType) -> None:
    """Those of the sequence and graph examples."""
    for inputs, outputs, kernel, dilation in ((5, 20, 3, 2), (20, 25, 5, 4), (25, 30, 7, 8)):
        options = {"padding": "causal", "dilation": dilation, "channels_last": True}
        _layer("conv1d", (2, 2048, inputs), (outputs, inputs, kernel), dtype, **options)
    for inputs, outputs in ((5, 30), (10, 5), (30, 20), (20, 10), (5, 2), (8, 32), (32, 8)):
        _layer("linear", (8192, inputs), (outputs, inputs), dtype)


def _transformer_layers(dtype: DType) -> None:
    """Those of a transformer encoder layer of width 256."""
    for inputs, outputs in ((256, 768), (256, 2048), (2048, 256)):
        _layer("linear", (256, inputs), (outputs, inputs), dtype)


def _frozen_layers(dtype: DType) -> None:
    """A frozen layer's kernels follow from its activation, how its weight is held, and its last strip's width."""
    lanes, x = lanes_for(dtype), normal((8, 16), dtype)
    for activation in ACTIVATIONS:
        freeze(SPECS["linear"].forward, normal((lanes, 16), dtype), activation=activation)(x)

    def run(inputs: int, outputs: int, kernel: int, groups: int = 1, kept: float = 1.0) -> None:
        weight = _activations((outputs, inputs // groups, kernel, kernel), kept, dtype)
        layer = freeze(SPECS["conv2d"].forward, weight, groups=groups, channels_last=True)
        for density in _ACTIVATION_DENSITIES:
            layer(_activations((1, 12, 12, inputs), density, dtype))

    for width in _strip_widths(dtype):
        run(16, width, 1)
    for inputs, kernel in ((256, 1), (16, 3), (256, 3)):
        run(inputs, 8 * lanes, kernel)
    for size in (1, 2, 4, 8, 16):
        run(32, 32, 3, groups=32 // size)
    run(16, 16, 3, kept=0.1)
    freeze(SPECS["linear"].forward, normal((8 * lanes, 16), dtype))(x[0])  # a single row has its own microkernel

    if dtype == np.float32:
        for width in _strip_widths(dtype)[: tuning().tile_registers]:
            freeze(SPECS["linear"].forward, normal((width, 16), dtype), precision="int16")(x)


def _point_layers(dtype: DType) -> None:
    """Every width, and a strided map."""
    sites = np.argwhere(np.ones((1, 8, 8)))
    neighbor_map(sites, 2, 2, spatial_shape=(8, 8))
    neighbors = neighbor_map(sites, 3, submanifold=True)
    for width in _strip_widths(dtype):
        _layer("sparse_conv", (len(sites), width), (width, width, 3, 3), dtype, neighbors=neighbors)


def _graph_layers(dtype: DType) -> None:
    """Each reduction and score has a kernel of its own, as has a sum of one channel."""
    edges = edge_map([[0, 1, 1], [1, 0, 1]])
    x = normal((2, 1, 1), dtype)
    weight = normal((3, 1), dtype)
    for reduce in ("sum", "max", "min"):
        vjp(SPECS["aggregate"].forward, x, weight, edges=edges, reduce=reduce, path="sparse")[1](x)
    for combine in ("dot", "add"):
        scores, backward = vjp(SPECS["edge_scores"].forward, x, x, edges=edges, combine=combine)
        backward(scores)
    gatv2_scores(x, x, x[0], edges=edges, negative_slope=0.2)
    gatv2_scores_backward(weight, x, x, x[0], edges=edges, negative_slope=0.2)

    many_edges = edge_map(np.ones((2, _SCATTERED_EDGES), np.int64))
    scores, backward = vjp(SPECS["edge_scores"].forward, x, x, edges=many_edges, combine="add")
    backward(scores)


def _model_steps(dtype: DType) -> None:
    if dtype == np.float32:
        model_warm_up.run_every_step()


WARM_UPS: list[Callable[[DType], None]] = [
    _image_layers,
    _narrow_layers,
    _transformer_layers,
    _point_layers,
    _graph_layers,
    _frozen_layers,
    _model_steps,
]
