"""Convolution over the occupied sites of a grid."""
