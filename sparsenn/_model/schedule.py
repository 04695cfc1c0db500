"""Cuts a graph into as few programs as it can, with the ops that NumPy must run between them."""

from collections import defaultdict
from typing import NamedTuple

from .graph import Constant, Graph, Node

Readers = dict[Node, list[Node]]  # of each value, directly or through views


class ProgramNodes(NamedTuple):
    """The nodes of one program."""

    nodes: list[Node]  # with the views and the constants that they read
    inputs: list[Node]
    results: list[Node]


class Task(NamedTuple):
    """One thing that a call does from Python."""

    work: ProgramNodes | Node  # a program, or one op for NumPy
    released: list[Node]  # the values that no later task reads


def schedule(graph: Graph) -> list[Task]:
    """Return the tasks that compute a graph, in order. They come in phases: some of NumPy's ops, and then a program.

    NumPy's ops run as early as they can, and the kernels as late, so that the kernels come together.
    """
    computed = [node for node in graph.nodes if node.inputs and not node.is_view]
    launched = {node for node in computed if node.op.has_kernel(node)}
    readers: Readers = defaultdict(list)
    for node in computed:
        for operand in node.inputs:
            readers[operand.base].append(node)
    phases = _earliest_phases(computed, launched)
    phases |= _latest_phases([node for node in computed if node in launched], readers, phases)

    work: list[ProgramNodes | Node] = []
    known = set(graph.inputs)
    for phase in range(max(phases.values(), default=0) + 1):
        for node in graph.nodes:
            is_for_numpy = node not in launched and not node.is_view and not isinstance(node.op, Constant)
            if is_for_numpy and phases.get(node, 0) == phase:
                work += _with_views(node, known)
        members = [node for node in computed if node in launched and phases[node] == phase]
        if members:
            program = _program_nodes(graph, members, readers)
            work.append(program)
            known.update(program.results)
    return _with_releases(work, graph.outputs)


def _earliest_phases(computed: list[Node], launched: set[Node]) -> dict[Node, int]:
    """Return each op's phase if it runs as soon as it can. A NumPy op that reads a kernel's result starts a new one."""
    phases: dict[Node, int] = {}
    for node in computed:
        phases[node] = 0
        for operand in node.inputs:
            ready = phases.get(operand.base, 0)
            if operand.base in launched and node not in launched:
                ready += 1
            phases[node] = max(phases[node], ready)
    return phases


def _latest_phases(kernels: list[Node], readers: Readers, earliest: dict[Node, int]) -> dict[Node, int]:
    """Return each kernel's phase if it runs as late as it can without delaying NumPy's ops, or adding a program."""
    last = max([earliest[node] for node in kernels], default=0)
    phases = dict.fromkeys(kernels, last)
    for node in reversed(kernels):
        for reader in readers[node]:
            deadline = phases[reader] if reader in phases else earliest[reader] - 1  # NumPy's ops open their phase
            phases[node] = min(phases[node], deadline)
    return phases


def _with_views(node: Node, known: set[Node]) -> list[Node]:
    """Return an op for NumPy, after the views and the constants that it needs and that aren't `known` yet."""
    if node in known:
        return []
    known.add(node)
    return [*[earlier for operand in node.inputs for earlier in _with_views(operand, known)], node]


def _program_nodes(graph: Graph, members: list[Node], readers: Readers) -> ProgramNodes:
    inside = set(members)
    results = [node for node in members if node in graph.outputs or not inside.issuperset(readers[node])]
    inputs = set()
    pending = [operand for node in members for operand in node.inputs]
    while pending:
        node = pending.pop()
        if node not in inside and (node.is_view or isinstance(node.op, Constant)):
            inside.add(node)
            pending += node.inputs
        elif node not in inside:
            inputs.add(node)
    nodes = [node for node in graph.nodes if node in inside]
    return ProgramNodes(nodes, [node for node in graph.nodes if node in inputs], results)


def _with_releases(work: list[ProgramNodes | Node], outputs: list[Node]) -> list[Task]:
    tasks = []
    needed = set(outputs)
    for item in reversed(work):
        # The caller holds the graph's inputs, so forgetting those would free nothing.
        tasks.append(Task(item, [node for node in set(item.inputs) - needed if node.inputs]))
        needed.update(item.inputs)
    return tasks[::-1]
