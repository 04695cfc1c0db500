"""How kernels are compiled, cached, and launched on threads."""
