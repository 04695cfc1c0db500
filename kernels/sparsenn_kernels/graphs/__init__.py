"""Kernels over a graph's edges: sorting them, a reduction over each node's, and a score for each."""
