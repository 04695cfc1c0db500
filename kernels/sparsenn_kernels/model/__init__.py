"""The kernels that run between a whole model's products."""
