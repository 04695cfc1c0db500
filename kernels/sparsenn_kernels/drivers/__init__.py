"""Loops that many ops share. An op supplies a formula, and a factory here makes its kernels."""
