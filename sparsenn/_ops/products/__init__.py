"""The routes of a matrix product, which linear and convolution share.

Each is prepared as a `Step`, which fills an array that the op has allocated.
"""
