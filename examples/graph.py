"""Attention over a graph of 100,000 nodes, with its SciPy adjacency matrix as the mask.

Each node has a noisy hint of its class, and edges of two kinds: most friends share its class, and strangers are
random. The model is not told which kind is which, and learns a bias for each. A tenth of the nodes are labelled.
The dense mask alone would take 10 GB.
"""

import argparse

import numpy as np
import scipy.sparse

import sparsenn
from adam import Adam

CLASSES, DEGREE, WIDTH = 8, 8, 16
KINDS = ("self", "friend", "stranger")


def random_edges(rng, labels, loyalty):
    """Each leads to its source's own class with probability `loyalty`, and otherwise anywhere."""
    nodes = len(labels)
    sources = np.repeat(np.arange(nodes), DEGREE)
    classes = np.where(rng.random(len(sources)) < loyalty, labels[sources], rng.integers(CLASSES, size=len(sources)))
    targets = rng.integers(nodes // CLASSES, size=len(sources)) * CLASSES + classes
    edges = scipy.sparse.csr_array((np.ones(len(sources), bool), (sources, targets)), shape=(nodes, nodes))
    return edges + edges.T


def make_graph(rng, nodes):
    """The adjacency matrix, the kind of each of its entries, and the nodes' features and labels."""
    labels = np.arange(nodes) % CLASSES
    loops = scipy.sparse.eye_array(nodes, dtype=bool, format="csr")
    ranked = (3 * loops).maximum(2 * random_edges(rng, labels, 0.85)).maximum(random_edges(rng, labels, 0))
    ranked.sum_duplicates()  # an edge bias needs canonical CSR
    features = np.eye(CLASSES, dtype=np.float32)[labels] + rng.standard_normal((nodes, CLASSES), np.float32)
    return ranked.astype(bool), 3 - ranked.data, features, labels


def forward(adjacency, kinds, features, weights):
    projection, kind_bias, classifier = weights
    projected, project = sparsenn.vjp(sparsenn.linear, features, projection)
    mixed, attend = sparsenn.vjp(
        sparsenn.scaled_dot_product_attention, *np.hsplit(projected, 3), adjacency, edge_bias=kind_bias[kinds]
    )
    scores, classify = sparsenn.vjp(sparsenn.linear, mixed, classifier)

    def backward(dscores):
        dmixed, dclassifier, _ = classify(dscores)
        dq, dk, dv, dbias = attend(dmixed, need_dbias=True)
        _, dprojection, _ = project(np.hstack([dq, dk, dv]), need_dx=False)
        return dprojection, np.bincount(kinds, dbias, len(KINDS)), dclassifier

    return scores, backward


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000)
    nodes, rng = parser.parse_args().nodes, np.random.default_rng(0)
    adjacency, kinds, features, labels = make_graph(rng, nodes)
    is_labelled = rng.random(nodes) < 0.1
    shapes = [(3 * WIDTH, CLASSES), len(KINDS), (CLASSES, WIDTH)]
    weights = [0.2 * rng.standard_normal(shape, np.float32) for shape in shapes]
    optimiser, truth = Adam(weights, 0.05), np.eye(CLASSES, dtype=np.float32)[labels]
    with sparsenn.trace() as decisions:
        for _ in range(40):
            scores, backward = forward(adjacency, kinds, features, weights)
            optimiser.step(backward((sparsenn.softmax(scores) - truth) * is_labelled[:, None]))
    print(f"attention took the {decisions[1].path} path at density {decisions[1].density:.2g}")
    print("learned bias:", ", ".join(f"{kind} {bias:.2f}" for kind, bias in zip(KINDS, weights[1], strict=True)))
    print(f"accuracy from a node's own hint: {np.mean(features.argmax(axis=1) == labels):.3f}")
    print(f"held-out accuracy: {np.mean((scores.argmax(axis=1) == labels)[~is_labelled]):.3f}")


if __name__ == "__main__":
    main()
