"""Matrix products, for linear and convolution: dense, skipping the zeros of dense storage, and following entries."""
