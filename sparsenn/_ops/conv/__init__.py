"""Convolution over one, two and three axes."""

from . import spec
from .ops import conv1d, conv1d_backward, conv2d, conv2d_backward, conv3d, conv3d_backward

__all__ = ["conv1d", "conv1d_backward", "conv2d", "conv2d_backward", "conv3d", "conv3d_backward", "spec"]
