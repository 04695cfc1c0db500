"""Small graphs that have every kind of step, so that `sparsenn compile` reaches each kernel that a model can launch."""

from collections.abc import Callable, Iterator

import numpy as np

from sparsenn_kernels.activations import FORMULAS
from sparsenn_kernels.model.formula import FUNCTIONS
from sparsenn_kernels.targets import tuning

from .._ops.conv.engine import epilogue_of
from .._ops.products.panels import lanes_for
from . import ops
from .compose import swap_axes
from .formulas import Operand, call
from .graph import Graph, Node, Op
from .model import Model
from .ops.gathers import linear_taps
from .types import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, INT64, KERNEL_TYPES, Array, DType

_POOL_WINDOWS = ((2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 1, 2))  # kernel, stride and padding


class _Sample:
    """A graph, and an input of zeros for each of its inputs."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.inputs: list[Array] = []

    def input(self, *shape: int, dtype: DType = FLOAT32) -> Node:
        self.inputs.append(np.zeros(shape, dtype))
        return self.graph.add_input(f"x{len(self.inputs)}", dtype, shape)

    def add(self, op: Op, *operands: Node, **named: Node) -> Node:
        return self.graph.add(op, *operands, **named)

    def ones(self, *shape: int) -> Node:
        return self.graph.add_constant(np.ones(shape, FLOAT32))

    def convolution(self, x: Node, outputs: int, kernel: int, *, groups: int = 1) -> Node:
        op = ops.Conv(stride=(1, 1), padding="same", dilation=(1, 1), groups=groups)
        return self.add(op, x, self.ones(outputs, int(x.shape[1] // groups), kernel, kernel))  # type: ignore[arg-type]


def _formulas(sample: _Sample) -> Iterator[Node]:
    x = sample.input(4)
    for name, function in FUNCTIONS.items():
        term = call(name, *[Operand(0)] * function.__code__.co_argcount)
        yield sample.add(ops.Formula(term, FLOAT32), x)
    for dtype in KERNEL_TYPES:
        yield sample.add(ops.Formula(Operand(0), FLOAT32), sample.input(4, dtype=dtype))
    for dtype in (FLOAT16, BFLOAT16, BOOL):
        yield sample.add(ops.Cast(dtype), x)


def _moves(sample: _Sample) -> Iterator[Node]:
    x = sample.input(4, 4)
    yield sample.add(ops.Concat(0), x, x)
    yield sample.add(ops.Resize(0, 8, lambda length, size: linear_taps(np.arange(size) / 2, length)), x)
    for index_type in (INT32, INT64):
        indices = sample.input(4, 4, dtype=index_type)
        yield sample.add(ops.GatherElements(0), x, indices)
        yield sample.add(ops.Gather(0), x, indices)
        yield sample.add(ops.Gather(0), sample.input(4, 4, dtype=FLOAT16), indices)


def _reductions(sample: _Sample) -> Iterator[Node]:
    x = sample.input(4, 16)
    for kind in ("sum", "max", "min", "variance"):
        yield sample.add(ops.Reduce(kind, (1,)), x)
    yield sample.add(ops.CumSum(1), x)
    yield sample.add(ops.Softmax(1), x)
    yield sample.add(ops.BatchNorm(1e-5), x, mean=sample.ones(16), variance=sample.ones(16))
    yield sample.add(ops.LayerNorm(1e-5), x)
    yield sample.add(ops.LayerNorm(1e-5, is_centred=False), x)


def _pools(sample: _Sample) -> Iterator[Node]:
    """Their kernels are specialised to the number of channels that they take at once."""
    for channels in (16, 32, 64):
        x = sample.input(1, channels, 12, 12)
        for kernel, stride, padding in _POOL_WINDOWS:
            for kind in ("max", "average"):
                yield sample.add(ops.Pool(kind, (kernel,) * 2, (stride,) * 2, ((padding, padding),) * 2), x)


def _products(sample: _Sample) -> Iterator[Node]:
    """Their kernels follow from how the weight is held, and from the widths of its strips."""
    for activation in (None, *FORMULAS):
        epilogue_of(FLOAT32, activation)
    lanes = lanes_for(FLOAT32)
    images = sample.input(1, 32, 12, 12)
    for registers in range(1, 2 * tuning().skip_registers):
        for kernel in (1, 3):
            yield sample.convolution(images, registers * lanes, kernel)
    for group_size in (1, 2, 4, 8, 16):
        yield sample.convolution(images, 32, 3, groups=32 // group_size)
    yield sample.convolution(sample.convolution(sample.input(1, 3, 8, 8), 32, 1), 32, 3, groups=32)
    for is_flipped in (False, True):
        pruned = sample.graph.add_constant(np.eye(512, dtype=FLOAT32))
        yield sample.add(ops.Linear(is_flipped=is_flipped), sample.input(16, 512), pruned)
    for registers in range(1, 9):  # a single row has loops of its own
        yield sample.add(ops.Linear(), sample.input(1, 64), sample.ones(registers * lanes, 64))
    matrices = sample.input(2, 16, 16)
    yield sample.add(ops.MatMul(), matrices, swap_axes(sample.graph, matrices, 1, 2))


def _attention(sample: _Sample) -> Iterator[Node]:
    for tokens in (4, 16):  # a few queries have a kernel of their own
        heads = sample.input(1, 2, tokens, 16)
        yield sample.add(ops.Attention(0.25), heads, heads, heads, bias=sample.input(1, 1, 1, tokens))


def _run(steps: Callable[[_Sample], Iterator[Node]]) -> None:
    sample = _Sample()
    for node in steps(sample):
        sample.graph.add_output(node)
    Model(sample.graph).run(sample.inputs)


def run_every_step() -> None:
    for steps in (_formulas, _moves, _reductions, _pools, _products, _attention):
        _run(steps)
