"""PyTorch's transformer modules, which it may run as one fused call. It never does while a mode is on.

Fused, they read neither their children's code nor a subclass's, and lay out their results in another way.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._context import is_unchanged
from .forwards import Forward
from .verdicts import why_not

FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_PARTS = (nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear, nn.LayerNorm, nn.Dropout, nn.ReLU, nn.GELU)
_SHORTEST_UNFUSED = 512  # tokens, from which our attention gains more than fusing does
_SMALL = 8192  # elements of a query, below which inference makes no large call


def _is_stock(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    is_wrapped = (forward.previous if isinstance(forward, Forward) else forward) is not None
    return type(module) in (*FUSED, *_PARTS) and is_unchanged(type(module)) and not is_wrapped


def _is_never_fused(module: nn.Module, tensors: list[Tensor]) -> bool:
    if module.training or not getattr(getattr(module, "self_attn", module), "batch_first", True):
        return True
    if not _is_stock(module):  # whose own code may pass other tensors on
        return False
    needs_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, *module.parameters()))
    return needs_graph or tensors[0].dim() != 3


def _is_fused_attention(module: nn.Module, tensors: list[Tensor]) -> bool:
    """Return whether a call that may be fused is `nn.MultiheadAttention`'s, and PyTorch would fuse it."""
    if not isinstance(module, nn.MultiheadAttention) or any(tensor is not tensors[0] for tensor in tensors):
        return False
    has_extras = module.bias_k is not None or module.add_zero_attn or module.in_proj_bias is None
    return module.num_heads % 2 == 0 and not has_extras and torch.backends.mha.get_fastpath_enabled()


def _why_stay_fused(module: nn.Module, tensors: list[Tensor], is_causal: bool) -> str | None:
    if reason := why_not(tensors[:1]):
        return reason
    is_attention = isinstance(module, nn.MultiheadAttention)
    if is_causal or len(tensors) != (3 if is_attention else 1):
        return "PyTorch may fuse it, and then reads masks in its own way"
    if reason := why_not(tensors):
        return reason
    is_cross_attention = any(tensor.shape != tensors[0].shape for tensor in tensors)
    if not is_cross_attention and tensors[0].shape[1] < _SHORTEST_UNFUSED:
        return "PyTorch may fuse it, which is faster at this length"
    return None


class FusedForward(Forward):
    """Watches a transformer module only where PyTorch wouldn't fuse it, or where our attention gains more."""

    __slots__ = ()

    def _watched(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: int | None) -> Any:
        module = self.module
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if module.training and type(module) is not nn.TransformerEncoder:
            return super()._watched(args, kwargs, key)
        if isinstance(module, nn.TransformerEncoder) or not tensors:  # it makes no call but to its layers
            return self.__wrapped__(*args, **kwargs)
        if _is_never_fused(module, tensors):
            return super()._watched(args, kwargs, key)
        if not _is_stock(module):
            return self._left(args, kwargs, "PyTorch may fuse it, and it has code that isn't PyTorch's")
        causal_at = 7 if isinstance(module, nn.MultiheadAttention) else 3
        is_causal = bool(args[causal_at] if len(args) > causal_at else kwargs.get("is_causal"))
        if reason := self._surroundings().obstacle or _why_stay_fused(module, tensors, is_causal):
            if type(tensors[0]) is Tensor and tensors[0].numel() < _SMALL:
                self._is_worth_watching[key] = False
            return self._left(args, kwargs, reason)
        if not all(map(_is_stock, module.modules())):
            return self._left(args, kwargs, "PyTorch may fuse it, and it has code that isn't PyTorch's")
        self._is_worth_watching[key] = True  # so that every call at this size is unfused alike
        result = super()._watched(args, kwargs, key)
        # Unfused, its output is a transposed view.
        return (result[0].contiguous(), *result[1:]) if _is_fused_attention(module, tensors) else result
