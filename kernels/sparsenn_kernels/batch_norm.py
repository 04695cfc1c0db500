"""Batch normalisation. Its sums are taken around a `centre` among the data, so that they don't cancel."""

from typing import Any

from .drivers.channels import channel_map, channel_sums
from .lang.vector import multiply_add


def _moments(x: Any, centre: Any) -> tuple[Any, ...]:
    return x - centre, (x - centre) * (x - centre)


def _moments_with_dy(x: Any, dy: Any, centre: Any) -> tuple[Any, ...]:
    return *_moments(x, centre), dy, dy * (x - centre)


def _normalized(x: Any, centre: Any, scale: Any, shift: Any) -> Any:
    return multiply_add(x - centre, scale, shift)


def _dx(x: Any, dy: Any, centre: Any, inverse: Any, pull: Any, shift: Any, scale: Any) -> Any:
    return multiply_add((x - centre) * inverse, pull, dy + shift) * scale


MOMENTS = channel_sums("batch_norm_moments", _moments, 2)
MOMENTS_WITH_DY = channel_sums("batch_norm_moments_with_dy", _moments_with_dy, 4)
FORWARD = channel_map("batch_norm_forward", _normalized)
BACKWARD = channel_map("batch_norm_backward", _dx)
