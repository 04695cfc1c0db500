"""PyTorch's transformer modules, which it may run as one fused call. It never does while a mode is on."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._planning.trace import Decision, is_tracing, record
from .._context import function_modes, is_compiling, is_jit_tracing
from .forwards import Forward

FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_SMALL = 8192  # elements of a query, below which inference makes no large call
_SHORTEST_UNFUSED = 512  # tokens, from which our attention gains more than fusing does


def _may_be_fused(module: nn.Module, tensors: list[Tensor]) -> bool:
    if module.training or tensors[0].dim() != 3 or not getattr(module, "self_attn", module).batch_first:
        return False
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, *module.parameters())))


def _is_fused_attention(module: nn.Module, tensors: list[Tensor]) -> bool:
    """Of a call that `_may_be_fused`, whether it is `nn.MultiheadAttention`'s and would be."""
    if not isinstance(module, nn.MultiheadAttention) or any(tensor is not tensors[0] for tensor in tensors):
        return False
    has_extras = module.bias_k is not None or module.add_zero_attn or module.in_proj_bias is None
    return module.num_heads % 2 == 0 and not has_extras and torch.backends.mha.get_fastpath_enabled()


def _is_causal(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    position = 7 if isinstance(module, nn.MultiheadAttention) else 3
    return bool(args[position] if len(args) > position else kwargs.get("is_causal"))


def _why_stay_fused(tensors: list[Tensor], is_causal: bool) -> str | None:
    if tensors[0].is_nested:
        return "it has a nested tensor"
    if is_causal or any(tensor.shape != tensors[0].shape for tensor in tensors):
        is_cross_attention = all(tensor.dim() == 3 for tensor in tensors) and len(tensors) == 3 and not is_causal
        return None if is_cross_attention else "PyTorch fuses it, and then reads masks in its own way"
    return None if tensors[0].shape[1] >= _SHORTEST_UNFUSED else "PyTorch fuses it, which is faster at this length"


class FusedForward(Forward):
    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_alone = not (is_compiling() or function_modes() or is_tracing() or is_jit_tracing())
        if is_alone and args and type(args[0]) is Tensor and not self.module.training and args[0].numel() < _SMALL:
            return self._stock(args, kwargs)
        return super().__call__(*args, **kwargs)

    def _watched(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: int | None, is_worth_it: bool | None) -> Any:
        module, tensors = self.module, [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if isinstance(module, nn.TransformerEncoder) or not tensors:  # it makes no call but to its layers
            return self._stock(args, kwargs)
        if not _may_be_fused(module, tensors):
            return super()._watched(args, kwargs, key, is_worth_it)
        reason = _why_stay_fused(tensors, _is_causal(module, args, kwargs))
        if reason is None:
            result = super()._watched(args, kwargs, key, is_worth_it)
            # Unfused, its output is a transposed view.
            return (result[0].contiguous(), *result[1:]) if _is_fused_attention(module, tensors) else result
        if is_tracing():
            record(Decision(type(module).__name__, "torch", None, reason))
        return self._stock(args, kwargs)
