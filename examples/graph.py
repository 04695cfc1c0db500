"""A graph attention network (GAT) that finds planted communities, in NumPy with `autograd`.

Each node has a noisy hint of its community. Most of its friends share that community, and as many strangers are
random. A tenth of the nodes are labelled, and the others are held out.
"""

import argparse

import autograd
import autograd.numpy as anp
import numpy as np

import sparsenn
import sparsenn.autograd as nn
from adam import Adam

COMMUNITIES = 8
FRIENDS = 8  # that each node chooses, and as many strangers
HEADS = 4
CHANNELS = 8  # of each head
STEPS = 40


def random_edges(rng, labels, loyalty):
    """Return edges that stay in their community with probability `loyalty`, and otherwise lead anywhere."""
    nodes = len(labels)
    targets = np.repeat(np.arange(nodes), FRIENDS)
    is_loyal = rng.random(len(targets)) < loyalty
    communities = np.where(is_loyal, labels[targets], rng.integers(COMMUNITIES, size=len(targets)))
    sources = rng.integers(nodes // COMMUNITIES, size=len(targets)) * COMMUNITIES + communities
    return np.stack([sources, targets])


def planted_graph(rng, nodes):
    """Return the map of the edges, the nodes' features and their labels."""
    labels = np.arange(nodes) % COMMUNITIES
    loops = np.tile(np.arange(nodes), (2, 1))
    links = np.hstack([random_edges(rng, labels, loyalty=0.85), random_edges(rng, labels, loyalty=0)])
    edge_index = np.hstack([loops, links, links[::-1]])
    hints = np.eye(COMMUNITIES, dtype=np.float32)[labels] + rng.standard_normal((nodes, COMMUNITIES), np.float32)
    return sparsenn.edge_map(edge_index, nodes), hints, labels


def layer_weights(rng, inputs, heads, channels):
    """Return a layer's projection, and the vectors that score an edge's source and its target."""
    shapes = [(heads * channels, inputs), (heads, channels), (heads, channels)]
    return [0.2 * rng.standard_normal(shape, np.float32) for shape in shapes]


def gat_layer(x, edges, projection, source_vector, target_vector):
    features = nn.linear(x, projection).reshape(len(x), *source_vector.shape)  # (nodes, heads, channels)
    as_source = anp.sum(features * source_vector, axis=-1)  # (nodes, heads)
    as_target = anp.sum(features * target_vector, axis=-1)
    scores = nn.edge_scores(as_source, as_target, edges=edges, combine="add")  # (edges, heads)
    leaky_scores = 0.2 * scores + 0.8 * nn.relu(scores)
    attention = nn.edge_softmax(leaky_scores, edges=edges)
    return nn.aggregate(features, attention, edges=edges).reshape(len(x), -1)


def network(weights, x, edges):
    hidden = nn.relu(gat_layer(x, edges, *weights[:3]))
    return gat_layer(hidden, edges, *weights[3:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=20_000)
    nodes = parser.parse_args().nodes
    rng = np.random.default_rng(0)
    edges, hints, labels = planted_graph(rng, nodes)
    is_labelled = rng.random(nodes) < 0.1
    weights = layer_weights(rng, COMMUNITIES, HEADS, CHANNELS) + layer_weights(rng, HEADS * CHANNELS, 1, COMMUNITIES)

    def loss(weights):
        return nn.cross_entropy(network(weights, hints, edges)[is_labelled], labels[is_labelled])

    optimiser = Adam(weights, 0.05)
    for _ in range(STEPS):
        optimiser.step(autograd.grad(loss)(weights))

    with sparsenn.trace() as decisions:
        predictions = network(weights, hints, edges).argmax(axis=1)
    last = decisions[-1]
    print(f"{last.op} took the {last.path} path over {edges.num_edges:,} edges, at density {last.density:.2g}")
    print(f"accuracy from a node's own hint: {np.mean(hints.argmax(axis=1) == labels):.3f}")
    print(f"held-out accuracy: {np.mean((predictions == labels)[~is_labelled]):.3f}")


if __name__ == "__main__":
    main()
