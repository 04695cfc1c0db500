"""How a pass walks a graph, and what its rules ask of nodes."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from ..compose import reshape
from ..graph import Constant, Graph, Node, Op, Source
from ..ops import Elementwise


class Rewriter:
    """The new graph that a rule adds to. A node that a rule is given already has its operands there."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.use_counts: Counter[Node] = Counter()

    def has_one_use(self, node: Node) -> bool:
        """Return whether fusing it into its reader leaves nobody who would need it computed a second time."""
        return self.use_counts[node] <= 1

    def fused(self, earlier: Node, later: Node, op: Op, **named: Node) -> Node:
        """Add a node that does the work of both: the earlier, with another op and with more named operands."""
        self.graph.source = earlier.source.followed_by(later.source)
        return self.graph.add(op, *earlier.operands, **{**earlier.named, **named})

    def call_it(self, name: str) -> None:
        """Give the nodes that are added next this name in `trace`."""
        self.graph.source = Source((name,), self.graph.source.layers)

    def number_beside(self, node: Node, function: str) -> tuple[Node, float] | None:
        """Match `function(x, number)`, where the number doesn't change the shape. Return `x` and the number."""
        for x, other in operand_orders(node, function):
            number = self.graph.number_of(other)
            if number is not None and x.shape == node.shape:
                return x, number
        return None

    def channel_vector(self, operand: Node, result: Node, axis: int) -> Node | None:
        """Return an operand as a vector, if it is broadcast to the result along all axes but one."""
        padded = (1,) * (result.rank - operand.rank) + operand.shape
        wanted = tuple([size if at == axis else 1 for at, size in enumerate(result.shape)])
        return reshape(self.graph, operand, (result.shape[axis],)) if padded == wanted else None


Rule = Callable[[Rewriter, Node], Node | None]  # gives a node to take this one's place, or None


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Apply a rule to each node in order, and again to what it gives. Drop whatever is then unused."""
    rewriter = Rewriter(graph.emptied())
    use_counts = graph.use_counts()
    new: dict[Node, Node] = {}
    for old in graph.nodes:
        node = rewriter.graph.insert(with_operands(old, new))
        rewriter.graph.source = node.source
        while (replacement := rule(rewriter, node)) is not None and replacement is not node:
            node = replacement
        new[old] = rewriter.graph.respell(node, old.shape)
        if new[old] in [new[operand] for operand in old.inputs]:  # it has gone, and is no longer a reader
            rewriter.use_counts[new[old]] -= 1
        rewriter.use_counts[new[old]] += use_counts[old]
    rewriter.graph.outputs = [new[output] for output in graph.outputs]
    return without_unused(rewriter.graph)


def with_operands(node: Node, new: Mapping[Node, Node]) -> Node:
    """Return the node reading the new versions of its operands."""
    if all(new[operand] is operand for operand in node.inputs):
        return node
    operands = tuple([new[operand] for operand in node.operands])
    return dataclasses.replace(node, operands=operands, named={name: new[old] for name, old in node.named.items()})


def ancestors(graph: Graph, nodes: Iterable[Node]) -> list[Node]:
    """Return these nodes and all that they depend on, in the graph's order."""
    needed = set(nodes)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.inputs)
    return [node for node in graph.nodes if node in needed]


def without_unused(graph: Graph) -> Graph:
    result = graph.emptied()
    for node in ancestors(graph, graph.outputs):
        result.insert(node)
    result.outputs = graph.outputs
    result.weights = {
        node.op.name: graph.weights[node.op.name] for node in result.nodes if isinstance(node.op, Constant)
    }
    return result


def function_of(node: Node) -> str | None:
    """Return the name of the elementwise function that a node applies to floats, if it does."""
    return node.op.function if isinstance(node.op, Elementwise) and node.operands[-1].dtype.kind == "f" else None


def operand_orders(node: Node, function: str) -> list[tuple[Node, Node]]:
    """Return a binary function's operands, in both orders if it commutes. Return none for any other node."""
    if function_of(node) != function:
        return []
    left, right = node.operands
    commutes = function in ("add", "multiply", "maximum", "minimum")
    return [(left, right), (right, left)] if commutes else [(left, right)]
