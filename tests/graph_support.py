"""Runs a graph as users do, and checks it against its own ops' references in float64, with no pass applied."""

import numpy as np

import sparsenn
from sparsenn._model.graph import Graph
from sparsenn._model.model import Model
from sparsenn._model.ops import Cast
from sparsenn._model.sizes import Expression, symbol
from sparsenn._model.types import FLOAT32


def _wide(array):
    return array.astype(np.float64) if array.dtype == FLOAT32 else array


def in_float64(graph, inputs):
    sizes = {
        size.name: value
        for node, array in zip(graph.inputs, inputs, strict=True)
        for size, value in zip(node.shape, array.shape, strict=True)
        if isinstance(size, Expression) and size.name
    }
    values = dict(zip(graph.inputs, map(_wide, inputs), strict=True))
    for node in graph.nodes:
        if graph.weight_of(node) is not None:
            values[node] = _wide(graph.weight_of(node).values())
        elif node.inputs:
            op = Cast(np.dtype(np.float64)) if node.op == Cast(FLOAT32) else node.op.with_sizes(sizes)
            named = {name: values[operand] for name, operand in node.named.items()}
            with np.errstate(all="ignore"):
                values[node] = op.reference(*[values[operand] for operand in node.operands], **named)
    return [values[output] for output in graph.outputs]


def graph_of(build, *inputs, symbolic=()):
    """`build(graph, *nodes)` returns the outputs. The first axes of every input get the names in `symbolic`."""
    graph = Graph()
    nodes = []
    for number, x in enumerate(inputs):
        shape = (*map(symbol, symbolic), *x.shape[len(symbolic) :])
        nodes.append(graph.add_input(f"x{number}", x.dtype, shape))
    outputs = build(graph, *nodes)
    for output in outputs if isinstance(outputs, list | tuple) else [outputs]:
        graph.add_output(output)
    return graph


def steps_of(model, inputs):
    """Each step's calls, such as "linear + relu", or else its path."""
    with sparsenn.trace() as decisions:
        model.run(inputs)
    return [
        each.reason.removeprefix("frozen: ") if each.reason.startswith("frozen") else each.path for each in decisions
    ]


def assert_right(graph, model, inputs):
    before = [x.copy() for x in inputs]
    results = model.run(inputs)
    for node, found, expected in zip(graph.outputs, results, in_float64(graph, inputs), strict=True):
        assert (found.dtype, found.shape) == (node.dtype, expected.shape)
        assert found.flags.c_contiguous
        assert not any(np.may_share_memory(found, other) for other in (*inputs, *results) if other is not found)
        if found.dtype == FLOAT32:
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5 * scale, err_msg=str(model.graph))
        else:
            np.testing.assert_array_equal(found, expected)
    for x, copy in zip(inputs, before, strict=True):
        assert x.tobytes() == copy.tobytes()


def check(build, *inputs, symbolic=(), in_kernels=True):
    """Return the optimised graph's ops, other than views, inputs, constants and outputs."""
    graph = graph_of(build, *inputs, symbolic=symbolic)
    model = Model(graph)
    assert_right(graph, model, inputs)
    assert ("numpy" not in steps_of(model, inputs)) == in_kernels
    return [node for node in model.graph.nodes if node.inputs and not node.is_view and node not in model.graph.outputs]


def normal(rng, *shape):
    return rng.standard_normal(shape, FLOAT32)


def constant(graph, rng, *shape, scale=1.0):
    return graph.add_constant(normal(rng, *shape) * np.float32(scale))
