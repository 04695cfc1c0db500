"""Reproduces, in a graph, the zeros that `nn.TransformerEncoder` gives at trailing padding when it isn't compiled."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import _context

_stock_forward = nn.TransformerEncoder.forward
_uncompiled_forward = _context.never_compiled(_stock_forward)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    return type(module) is kind and not _has_hooks(module)


def _may_nest(encoder: nn.TransformerEncoder, src: Tensor, mask: Tensor | None) -> bool:
    """Return whether the stock encoder would turn a padded batch into a nested tensor, if its padding is trailing."""
    is_enabled = encoder.use_nested_tensor and torch.backends.mha.get_fastpath_enabled()
    return is_enabled and not encoder.layers[0].training and src.dim() == 3 and mask is None


def _can_be_reproduced(encoder: nn.TransformerEncoder, padding: Tensor) -> bool:
    """Return whether the padded batch gives the nested tensor's values at the real tokens."""
    if not encoder.mask_check or not (encoder.norm is None or _is_plain(encoder.norm, nn.LayerNorm)):
        return False
    if not all(_is_plain(layer, nn.TransformerEncoderLayer) for layer in encoder.layers):
        return False
    # A layer with a hook anywhere adds a float mask to its scores, whereas nesting drops each token with a nonzero.
    return padding.dtype == torch.bool or not any(_has_hooks(module) for module in encoder.layers.modules())


class EncoderForward:
    """Stands in for the `forward` of an `nn.TransformerEncoder`."""

    def __init__(self, encoder: nn.TransformerEncoder) -> None:
        self._encoder = encoder

    @staticmethod
    def suits(module: nn.Module) -> bool:
        """Return whether a module runs PyTorch's own encoder code."""
        if not isinstance(module, nn.TransformerEncoder) or type(module).forward is not _stock_forward:
            return False
        own = vars(module).get("forward")
        return own is None or getattr(own, "__func__", None) is _stock_forward

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._encoder, "forward")  # the class's own, since the copy has no attributes yet

    def __call__(
        self, src: Tensor, mask: Tensor | None = None, src_key_padding_mask: Tensor | None = None, is_causal: Any = None
    ) -> Tensor:
        encoder = self._encoder
        padding = src_key_padding_mask
        is_causal = bool(is_causal)  # only a hint, and detecting it would break the graph
        if padding is None or not (torch.compiler.is_dynamo_compiling() and _may_nest(encoder, src, mask)):
            return _stock_forward(encoder, src, mask, padding, is_causal)
        if not _can_be_reproduced(encoder, padding):
            return _uncompiled_forward(encoder, src, mask, padding, is_causal)

        is_padded = padding != 0  # (batch, tokens)
        is_trailing = (is_padded[:, 1:] >= is_padded[:, :-1]).all()
        filler = src.new_zeros(src.shape[-1])
        if encoder.norm is not None:
            filler = encoder.norm(filler)
        is_filled = (is_padded & is_trailing)[..., None]
        return torch.where(is_filled, filler, _stock_forward(encoder, src, mask, padding, is_causal))
