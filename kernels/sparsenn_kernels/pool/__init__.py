"""Max-pool. One, two and three axes share these kernels: missing axes have size 1."""
