"""Computes, once, the nodes that read only constants, such as a transposed or a dequantised weight."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from .._model.weights import Weight
from ._nodes import CONTROL_FLOW, Body, FileNode, subgraphs
from ._operators import has_translation
from ._reference import Reference

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")  # how these operators' names start


def _computed(node: FileNode, constants: Mapping[str, Weight]) -> dict[str, Weight] | None:
    """Return a node's outputs, if they are constant tensors."""
    if not all(name in constants for name in node.reads) or node.operator.startswith(_RANDOM):
        return None
    if node.operator == "Identity":
        return {node.outputs[0]: constants[node.inputs[0]]}
    if node.operator in CONTROL_FLOW or any(subgraphs(node.proto)):
        return None
    if node.operator == "Resize" and has_translation(node):  # the reference rounds its sizes in another way
        return None
    try:
        results = Reference(node)({name: constants[name].values() for name in node.reads})
    except ValueError:  # a translator may take it, or it may be in a branch that never runs
        return None
    if not all(isinstance(result, np.ndarray) for result in results.values()):
        return None
    return {name: Weight(result) for name, result in results.items()}


def fold_constants(body: Body, outer: Mapping[str, Weight]) -> Body:
    """Return the body with its constant nodes computed. It keeps the constants, `outer` ones too, that it reads."""
    constants = {name: weight for name, weight in outer.items() if name not in body.inputs} | body.constants
    nodes = []
    for node in body.nodes:
        results = _computed(node, constants)
        if results is None:
            bodies = {name: fold_constants(inner, constants) for name, inner in node.bodies.items()}
            nodes.append(replace(node, attributes=node.attributes | bodies) if bodies else node)
        else:
            constants |= results
    # Control flow's bodies have their own constants, so only its inputs count. Other nodes need all that they read.
    read = {*body.outputs, *[name for node in nodes for name in node.inputs]}
    read.update(name for node in nodes if not node.bodies for name in node.reads)
    return replace(body, nodes=tuple(nodes), constants={name: constants[name] for name in read & constants.keys()})
