"""Attention over a graph of 100,000 nodes, with its SciPy adjacency matrix as the mask.

Each node has a noisy hint of its class, and most of its edges lead to the same class. A tenth of the nodes
are labelled. The dense mask alone would take 10 GB.
"""

import argparse

import numpy as np
import scipy.sparse

import sparsenn
from adam import Adam

CLASSES, DEGREE, WIDTH = 8, 8, 16


def make_graph(rng, nodes):
    labels, sources = np.arange(nodes) % CLASSES, np.repeat(np.arange(nodes), DEGREE)
    classes = np.where(rng.random(len(sources)) < 0.85, labels[sources], rng.integers(CLASSES, size=len(sources)))
    targets = rng.integers(nodes // CLASSES, size=len(sources)) * CLASSES + classes
    edges = scipy.sparse.csr_array((np.ones(len(sources), bool), (sources, targets)), shape=(nodes, nodes))
    features = np.eye(CLASSES, dtype=np.float32)[labels] + rng.standard_normal((nodes, CLASSES), np.float32)
    return edges + edges.T + scipy.sparse.eye_array(nodes, dtype=bool), features, labels


def forward(adjacency, features, weights):
    projected, project = sparsenn.vjp(sparsenn.linear, features, weights[0])
    mixed, attend = sparsenn.vjp(sparsenn.scaled_dot_product_attention, *np.hsplit(projected, 3), adjacency)
    scores, classify = sparsenn.vjp(sparsenn.linear, mixed, weights[1])

    def backward(dscores):
        dmixed, last, _ = classify(dscores)
        return project(np.hstack(attend(dmixed)), need_dx=False)[1], last

    return scores, backward


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000)
    nodes, rng = parser.parse_args().nodes, np.random.default_rng(0)
    adjacency, features, labels = make_graph(rng, nodes)
    is_labelled = rng.random(nodes) < 0.1
    weights = [0.2 * rng.standard_normal(shape, np.float32) for shape in [(3 * WIDTH, CLASSES), (CLASSES, WIDTH)]]
    optimiser, truth = Adam(weights, 0.05), np.eye(CLASSES, dtype=np.float32)[labels]
    with sparsenn.trace() as decisions:
        for _ in range(40):
            scores, backward = forward(adjacency, features, weights)
            optimiser.step(backward((sparsenn.softmax(scores) - truth) * is_labelled[:, None]))
    print(f"attention took the {decisions[1].path} path at density {decisions[1].density:.2g}")
    print(f"accuracy from a node's own hint: {np.mean(features.argmax(axis=1) == labels):.3f}")
    print(f"held-out accuracy: {np.mean((scores.argmax(axis=1) == labels)[~is_labelled]):.3f}")


if __name__ == "__main__":
    main()
