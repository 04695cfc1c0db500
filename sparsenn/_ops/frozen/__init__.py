"""Layers whose weight is packed once."""

from .layer import FrozenLayer, freeze

__all__ = ["FrozenLayer", "freeze"]
