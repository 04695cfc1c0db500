"""Cuts a graph into as few programs as it can, with the ops that NumPy must run between them."""

from collections import defaultdict
from typing import NamedTuple

from .graph import Constant, Graph, Node


class Stage(NamedTuple):
    """The nodes of one program."""

    nodes: list[Node]  # with the views and the constants that they read
    inputs: list[Node]
    results: list[Node]


class Step(NamedTuple):
    work: Stage | Node  # a program, or one op for NumPy
    released: list[Node]  # the values that no later step reads


def schedule(graph: Graph) -> list[Step]:
    """NumPy's ops run as early as they can, and the kernels as late, so that the kernels come together."""
    computed = [node for node in graph.nodes if node.inputs and not node.is_view]
    launched = {node for node in computed if node.op.has_kernel(node)}
    readers = defaultdict(list)
    for node in computed:
        for operand in node.inputs:
            readers[operand.base].append(node)

    # A phase is some of NumPy's ops, and then one program.
    phases: dict[Node, int] = defaultdict(int)
    for node in computed:
        for source in (operand.base for operand in node.inputs):
            phases[node] = max(phases[node], phases[source] + (source in launched and node not in launched))
    last = max([phases[node] for node in launched], default=0)
    for node in reversed(computed):
        if node in launched:
            phases[node] = min([last, *[phases[reader] - (reader not in launched) for reader in readers[node]]])

    work: list[Stage | Node] = []
    known = set(graph.inputs)
    for phase in range(last + 2):
        for node in graph.nodes:
            is_for_numpy = node not in launched and not node.is_view and not isinstance(node.op, Constant)
            if is_for_numpy and phases[node] == phase:
                work += _with_views(node, known)
        members = [node for node in computed if node in launched and phases[node] == phase]
        if members:
            stage = _stage(graph, members, readers)
            work.append(stage)
            known.update(stage.results)
    return _with_releases(work, graph.outputs)


def _with_views(node: Node, known: set[Node]) -> list[Node]:
    """Return an op for NumPy, after the views and the constants that it needs and that aren't `known` yet."""
    if node in known:
        return []
    known.add(node)
    return [*[earlier for operand in node.inputs for earlier in _with_views(operand, known)], node]


def _stage(graph: Graph, members: list[Node], readers: dict[Node, list[Node]]) -> Stage:
    inside = set(members)
    results = [node for node in members if node in graph.outputs or not inside.issuperset(readers[node])]
    inputs = set()
    pending = [operand for node in members for operand in node.inputs]
    for node in pending:
        if node not in inside and (node.is_view or isinstance(node.op, Constant)):
            inside.add(node)
            pending += node.inputs
        elif node not in inside:
            inputs.add(node)
    nodes = [node for node in graph.nodes if node in inside]
    return Stage(nodes, [node for node in graph.nodes if node in inputs], results)


def _with_releases(work: list[Stage | Node], outputs: list[Node]) -> list[Step]:
    steps = []
    needed = set(outputs)
    for item in reversed(work):
        # The caller holds the graph's inputs, so forgetting those would free nothing.
        steps.append(Step(item, [node for node in set(item.inputs) - needed if node.inputs]))
        needed.update(item.inputs)
    return steps[::-1]
