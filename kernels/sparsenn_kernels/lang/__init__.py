"""The small language that kernels are written in: pointers, vectors and the decorators that compile them."""
