"""How the graph ops' time and memory grow with the edges."""

import tracemalloc

import numpy as np

import sparsenn
from harness import on_threads, race
from rows.graphs import power_law_edges

DEGREE = 14
HEADS = 4
CHANNELS = 16


def attention_step(edge_index, nodes):
    """Return a function that makes the map, and runs attention over the edges forward and backward."""
    x = np.random.default_rng(0).standard_normal((nodes, HEADS, CHANNELS), np.float32)

    def step():
        edges = sparsenn.edge_map(edge_index, nodes)
        scores, score_backward = sparsenn.vjp(sparsenn.edge_scores, x, x, edges=edges)
        attention, softmax_backward = sparsenn.vjp(sparsenn.edge_softmax, scores, edges=edges, out=scores)
        y, aggregate_backward = sparsenn.vjp(sparsenn.aggregate, x, attention, edges=edges)
        dvalue, dattention = aggregate_backward(y)
        return dvalue, *score_backward(softmax_backward(dattention, out=dattention))

    return step


def peak_bytes(step):
    tracemalloc.start()
    try:
        step()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_graphs_scale_with_the_edges(benchmark, results):
    graphs = {f"{count:,}": power_law_edges(count // DEGREE, count) for count in (10**5, 10**6, 10**7)}
    graphs["1,000,000, a star"] = graphs["1,000,000"] * [[1], [0]]
    steps = {name: attention_step(edge_index, edge_index.shape[1] // DEGREE) for name, edge_index in graphs.items()}
    with on_threads(2):
        for name, seconds in race(benchmark, steps).items():
            results.add("graph growth", name, {"seconds": seconds, "bytes": peak_bytes(steps[name])})
