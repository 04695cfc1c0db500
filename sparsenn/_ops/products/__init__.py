"""The routes of a matrix product, which linear and convolution share.

Each is prepared as a `Fill`, which fills an array that the op has allocated.
"""
