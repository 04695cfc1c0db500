"""The Numba kernels behind sparsenn. Private: they check nothing, and may change in any release."""
