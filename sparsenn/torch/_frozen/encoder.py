"""`nn.TransformerEncoder`, which gives zeros at trailing padding, but only if it isn't being compiled."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import _context


def _is_plain(module: nn.Module | None, kind: type[nn.Module]) -> bool:
    return module is not None and type(module) is kind and not (module._forward_hooks or module._forward_pre_hooks)


class EncoderForward:
    """Stands in for its `forward`, and does in a graph what PyTorch's nested tensors do outside one."""

    def __init__(self, encoder: nn.TransformerEncoder) -> None:
        self._encoder = encoder

    @staticmethod
    def suits(module: nn.Module) -> bool:
        is_stock = type(module).forward is nn.TransformerEncoder.forward
        own = vars(module).get("forward")
        return is_stock and getattr(own, "__func__", own) in (None, nn.TransformerEncoder.forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._encoder, "forward")  # the class's own, since the copy has no attributes yet

    def __call__(
        self, src: Tensor, mask: Tensor | None = None, src_key_padding_mask: Tensor | None = None, is_causal: Any = None
    ) -> Tensor:
        encoder, padding = self._encoder, src_key_padding_mask
        arguments = encoder, src, mask, padding, bool(is_causal)  # only a hint, and finding it breaks the graph
        may_nest = (
            encoder.use_nested_tensor and torch.backends.mha.get_fastpath_enabled() and not encoder.layers[0].training
        )
        if not (_context.is_compiling() and may_nest and src.dim() == 3 and mask is None) or padding is None:
            return nn.TransformerEncoder.forward(*arguments)
        are_plain = all(_is_plain(layer, nn.TransformerEncoderLayer) for layer in encoder.layers)
        if not (are_plain and encoder.mask_check and (encoder.norm is None or _is_plain(encoder.norm, nn.LayerNorm))):
            return _uncompiled(*arguments)
        is_padded, filler = padding != 0, src.new_zeros(src.shape[-1])
        is_trailing = (is_padded[:, 1:] >= is_padded[:, :-1]).all()
        filler = filler if encoder.norm is None else encoder.norm(filler)
        return torch.where((is_padded & is_trailing)[..., None], filler, nn.TransformerEncoder.forward(*arguments))


_uncompiled = _context.never_compiled(nn.TransformerEncoder.forward)
