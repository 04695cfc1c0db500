"""Convolution and its gradients. All three products are written on one geometry, a `Gather`."""
