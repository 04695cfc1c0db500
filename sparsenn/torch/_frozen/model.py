"""`freeze`: copies a model, and makes the copy refuse whatever would change its weights."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from ..._arguments import flag
from .. import _context
from .._accelerate import accelerate
from ..spconv.conv import SparseConvolution
from . import entries
from .encoder import EncoderForward
from .weights import ADVICE, FrozenWeight

Model = TypeVar("Model", bound=nn.Module)
_TABLES = nn.Embedding | nn.EmbeddingBag


def _train(model: nn.Module, mode: bool = True) -> nn.Module:
    if mode:
        raise ValueError(f"a frozen model can't be trained; train the original, and {ADVICE}")
    return type(model).train(model, mode)


def _load_state_dict(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    raise ValueError(f"a frozen model can't load weights; load them into the original, and {ADVICE}")


def _apply(model: nn.Module, convert: Any, recurse: bool = True) -> nn.Module:
    """Every move comes here, also that of a module which holds this one."""
    refusal = ValueError(
        f"a frozen model can't move to another device, type or layout; move the original, and {ADVICE}"
    )
    try:
        is_unchanged = all(convert(tensor) is tensor for tensor in (*model.parameters(), *model.buffers()))
    except (AssertionError, RuntimeError) as error:  # there is no such device
        raise refusal from error
    if not is_unchanged:
        raise refusal
    return model


def _state_dict(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Packed weights come as plain copies that refuse writes, and tied ones as one tensor."""
    state, copies = type(model).state_dict(model, *args, **kwargs), dict[Any, Tensor]()
    with torch.inference_mode():
        for name, value in state.items():
            if isinstance(value, FrozenWeight):
                state[name] = copies[value._held] = copies[value._held] if value._held in copies else value.clone()
    return state


def _reduce(model: nn.Module, protocol: int) -> tuple[Any, ...]:
    """A stored format: `freeze`, and a model with plain weights."""
    return partial(freeze, skip_padding=vars(model)["forward"].skips_padding), (stock_view(model),)


_OVERRIDES: dict[str, Callable[..., Any]] = {
    "train": _train,
    "load_state_dict": _load_state_dict,
    "_apply": _apply,
    "state_dict": _state_dict,
    "__reduce_ex__": _reduce,
}


def is_frozen(model: nn.Module) -> bool:
    return isinstance(vars(model).get("forward"), entries.Entry)


def stock_view(model: Model) -> Model:
    """It shares a frozen model's parts. A deep copy or a pickle of it is an ordinary model."""
    view, forward = object.__new__(type(model)), vars(model)["forward"].__wrapped__
    vars(view).update({name: value for name, value in vars(model).items() if name not in (*_OVERRIDES, "forward")})
    if getattr(forward, "__func__", None) is not type(model).forward and not isinstance(forward, EncoderForward):
        vars(view)["forward"] = forward
    return view


def _snapshot(model: Model) -> Model:
    """A copy whose matrices and filters may be packed. Tables that are only looked up in stay as they are."""
    renormed = [module.weight for module in model.modules() if isinstance(module, _TABLES) and module.max_norm]
    memo: dict[int, Any] = {id(weight): copy.deepcopy(weight) for weight in renormed}  # which each call writes to
    for module in model.modules():
        may_pack = not (isinstance(module, _TABLES | nn.RNNBase | SparseConvolution) or _context.is_scripted(module))
        for weight in module.parameters(recurse=False):
            if may_pack and id(weight) not in memo and _is_packable(weight):
                memo[id(weight)] = nn.Parameter(FrozenWeight.of(weight.detach().clone()), False)
        for value in vars(module).values():
            if isinstance(value, Tensor) and value.grad_fn is not None:  # which `deepcopy` refuses
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


def _is_packable(weight: Tensor) -> bool:
    is_plain = type(weight) in (nn.Parameter, FrozenWeight) and weight.layout == torch.strided
    return is_plain and weight.dtype is torch.float32 and weight.dim() > 1 and weight.numel() > 0


def _apply_pruning(module: nn.Module) -> None:
    """`torch.nn.utils.prune` multiplies a weight by its mask before every call. Here that is done once."""
    for number, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, prune.BasePruningMethod) and type(hook).apply_mask is prune.BasePruningMethod.apply_mask:
            name = hook._tensor_name
            if isinstance(getattr(module, f"{name}_orig"), FrozenWeight):
                setattr(module, name, FrozenWeight.of(hook.apply_mask(module)))  # type: ignore[no-untyped-call]
                module._buffers[f"{name}_mask"] = FrozenWeight.of(getattr(module, f"{name}_mask"))
                del module._forward_pre_hooks[number]


def freeze(model: Model, *, skip_padding: bool = False) -> Model:
    """A copy of `model` for inference on the CPU, with its weights packed once, its layers fused, and zeros skipped.

    It is of the model's class, takes the same arguments, and gives what `model.eval()` gives under `torch.no_grad()`.
    Its first call captures the model's graph. With `skip_padding`, tokens that an attention mask marks as padding
    aren't computed, and the outputs at their own positions are unspecified.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze: model must be a torch.nn.Module, got {type(model).__name__}")
    skip_padding = flag("freeze: skip_padding", skip_padding)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not tensor.is_cpu:
            raise ValueError(
                f"freeze: {name} is on {tensor.device}, and sparsenn runs on the CPU only; pass model.cpu()"
            )
    with torch.inference_mode(False), torch.no_grad():
        frozen = accelerate(_snapshot(stock_view(model) if is_frozen(model) else model), enabled=False)
        frozen.eval()
        for parameter in frozen.parameters():
            parameter.requires_grad, parameter.grad = False, None
        for module in frozen.modules():
            _apply_pruning(module)
    entries.install(frozen, skips_padding=skip_padding)
    vars(frozen).update({name: partial(method, frozen) for name, method in _OVERRIDES.items()})
    return frozen


freeze.__module__ = "sparsenn.torch"  # by which a pickle names it
