"""Fuses chains of elementwise ops into formulas, each of which makes one pass over memory."""

from sparsenn_kernels.model.formula import MAX_OPERANDS

from ..formulas import Number, Operand, Term, substituted, subterms
from ..graph import Graph, Node
from ..ops import Cast, Formula
from ..ops.elementwise import Pointwise
from ..types import FLOAT32
from .rewriting import Rewriter, rewrite

_MOST_TERMS = 48


def fuse_formulas(graph: Graph) -> Graph:
    return rewrite(graph, _fused)


def _is_fusable(node: Node) -> bool:
    return isinstance(node.op, Pointwise) and node.op.has_kernel(node)


def _is_worth_inlining(rewriter: Rewriter, operand: Node, reader: Node) -> bool:
    """An operand that is shared or broadcast would be computed several times over. Only a load converts for free."""
    if not _is_fusable(operand):
        return False
    return operand.op == Cast(FLOAT32) or (rewriter.has_one_use(operand) and operand.shape == reader.shape)


def _formula(rewriter: Rewriter, node: Node, inlined: list[Node]) -> tuple[Term, list[Node]]:
    """Return a node's term with these operands' own terms in it, and the operands that are left."""
    positions: dict[Node, int] = {}

    def term_of(value: Node) -> Term:
        number = rewriter.graph.number_of(value)
        if number is not None and value.rank == 0 and value.dtype == FLOAT32:
            return Number.of(number)
        if value is node or value in inlined:
            assert isinstance(value.op, Pointwise)
            return substituted(value.op.as_term(), [term_of(operand) for operand in value.operands])
        return Operand(positions.setdefault(value, len(positions)))

    return term_of(node), list(positions)


def _fused(rewriter: Rewriter, node: Node) -> Node | None:
    if not _is_fusable(node) or isinstance(node.op, Formula):
        return None
    inlined: list[Node] = []
    for operand in dict.fromkeys(node.operands):
        if _is_worth_inlining(rewriter, operand, node):
            term, operands = _formula(rewriter, node, [*inlined, operand])
            if len(operands) <= MAX_OPERANDS and len(list(subterms(term))) <= _MOST_TERMS:
                inlined.append(operand)
    term, operands = _formula(rewriter, node, inlined)
    if operands == list(node.operands) or not operands:
        return None
    for operand in reversed(inlined):
        rewriter.graph.source = operand.source.followed_by(rewriter.graph.source)
    return rewriter.graph.add(Formula(term, node.dtype), *operands)
