"""`freeze`: copies a model, and makes the copy refuse whatever would change its weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..._arguments import flag
from ..._ops.frozen.weights import Precision, check_precision
from .. import _context
from .._accelerate import accelerate
from ..spconv.conv import SparseConvolution
from . import entries, pruning
from .snapshot import Memo, snapshot
from .weights import ADVICE, FrozenWeight

Model = TypeVar("Model", bound=nn.Module)
_EMBEDDINGS = nn.Embedding | nn.EmbeddingBag
_IS_EVALUATED = "_sparsenn_is_evaluated"  # part of the pickle format: `eval()` has been called on this model's weights


def _train(model: nn.Module, mode: bool = True, *, modes: list[tuple[nn.Module, bool]]) -> nn.Module:
    """Put each module back in the mode that `eval()` left it in. An override of `train` may write to weights."""
    if mode:
        raise ValueError(f"a frozen model can't be trained; train the original, and {ADVICE}")
    for module, is_training in modes:
        module.training = is_training
    return model


def _requires_grad(model: nn.Module, requires_grad: bool = True) -> nn.Module:
    if requires_grad:
        raise ValueError(f"a frozen model computes no gradients; train the original, and {ADVICE}")
    return type(model).requires_grad_(model, requires_grad=False)


def _load_state_dict(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    raise ValueError(f"a frozen model can't load weights; load them into the original, and {ADVICE}")


def _apply(model: nn.Module, convert: Any, recurse: bool = True) -> nn.Module:
    """Refuse a move that would change any tensor. Every move comes here, also that of a module that holds this one."""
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
    """Return the state, with packed weights as plain copies that refuse writes. Tied ones share a copy."""
    state = type(model).state_dict(model, *args, **kwargs)
    copies: dict[Any, Tensor] = {}
    with torch.inference_mode():
        for name, value in state.items():
            if isinstance(value, FrozenWeight):
                if value._held not in copies:
                    copies[value._held] = value.clone()
                state[name] = copies[value._held]
    return state


def _reduce(model: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Pickle a frozen model as a call of `freeze` on a model with plain weights. Later releases must read that."""
    plain = stock_copy(model)
    vars(plain)[_IS_EVALUATED] = True
    return partial(freeze, **options_of(model)), (plain,)


def _deepcopy(model: nn.Module, memo: Memo) -> nn.Module:
    return freeze(model, **options_of(model))


_OVERRIDES: dict[str, Callable[..., Any]] = {
    "train": _train,
    "requires_grad_": _requires_grad,
    "load_state_dict": _load_state_dict,
    "_apply": _apply,
    "state_dict": _state_dict,
    "__reduce_ex__": _reduce,
    "__deepcopy__": _deepcopy,
}


def is_frozen(model: nn.Module) -> bool:
    return isinstance(vars(model).get("forward"), entries.Entry)


def options_of(frozen: nn.Module) -> dict[str, Any]:
    """Return the keyword arguments that a model was frozen with."""
    entry = vars(frozen)["forward"]
    return {"skip_padding": entry.skips_padding, "precision": entry.session.precision}


def _stock_attributes(module: nn.Module) -> dict[str, Any] | None:
    """Return a frozen model's attributes without those that `freeze` added, or None for any other module."""
    if not is_frozen(module):
        return None
    attributes = {name: value for name, value in vars(module).items() if name not in _OVERRIDES}
    forward = attributes.pop("forward").__wrapped__
    is_class_forward = getattr(forward, "__func__", None) is type(module).forward
    if not (is_class_forward or isinstance(forward, entries.STAND_INS)):
        attributes["forward"] = forward
    return attributes


def stock_copy(model: Model) -> Model:
    """Return an ordinary model with the same values, which shares nothing with `model`. That may be frozen."""
    with torch.inference_mode(False), torch.no_grad():
        # A clone, unlike a deep copy, leaves behind the rest of a storage that the weight is a view of.
        clones = {id(weight): nn.Parameter(weight.clone(), requires_grad=False) for weight in _packable_weights(model)}
        return snapshot(model, clones, _stock_attributes)


def _is_packable(weight: Tensor) -> bool:
    is_plain = type(weight) in (nn.Parameter, FrozenWeight) and weight.layout == torch.strided
    is_float = weight.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return is_plain and is_float and weight.dim() > 1 and weight.numel() > 0


def _packable_weights(model: nn.Module) -> list[Tensor]:
    """Return the model's matrices and filters. Tables that are only looked up in are not among them."""
    weights: dict[int, Tensor] = {}
    for module in model.modules():
        if not (isinstance(module, _EMBEDDINGS | nn.RNNBase | SparseConvolution) or _context.is_scripted(module)):
            weights |= {id(weight): weight for weight in module.parameters(recurse=False) if _is_packable(weight)}
    for module in model.modules():
        if isinstance(module, _EMBEDDINGS) and module.max_norm:  # each call writes to its table
            weights.pop(id(module.weight), None)
    return list(weights.values())


def _with_frozen_weights(model: Model, precision: Precision) -> Model:
    """Return a model that takes over the tensors of `model`, with a `FrozenWeight` wherever it had a packable one."""
    replacements: Memo = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    tables = {
        id(table) for module in model.modules() if isinstance(module, _EMBEDDINGS) for table in module.parameters()
    }
    for weight in _packable_weights(model):
        frozen = FrozenWeight.of(weight.detach(), keeps_float32=precision == "int16" and id(weight) in tables)
        replacements[id(weight)] = nn.Parameter(frozen, requires_grad=False)
    return snapshot(model, replacements)


def _check_arguments(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze: model must be a torch.nn.Module, got {type(model).__name__}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not tensor.is_cpu:
            raise ValueError(
                f"freeze: {name} is on {tensor.device}, and sparsenn runs on the CPU only; pass model.cpu()"
            )


def freeze(model: Model, *, skip_padding: bool = False, precision: Precision = "float32") -> Model:
    """Return a copy of `model` for inference on the CPU, with its weights packed, its layers fused and zeros skipped.

    It is of the model's class, takes the same arguments, and gives what `model.eval()` gives under `torch.no_grad()`.
    Its first call captures the model's graph. With `skip_padding`, tokens that an attention mask marks as padding
    aren't computed, and the outputs at their own positions are unspecified. With `precision="int16"`, linear layers
    multiply 16-bit integers.
    """
    _check_arguments(model)
    skip_padding = flag("freeze: skip_padding", skip_padding)
    check_precision(precision)
    with torch.inference_mode(False), torch.no_grad():
        plain = accelerate(stock_copy(model), enabled=False)  # whose stand-ins would hide the layers from a capture
        if not (vars(plain).pop(_IS_EVALUATED, False) or is_frozen(model)):
            plain.eval()  # while the weights may still be written to: LoRA layers merge theirs
        for parameter in plain.parameters():
            parameter.requires_grad = False
            parameter.grad = None
        if _context.is_scripted(plain):
            entries.warn_of_no_kernels("TorchScript can't be captured; freeze the model that it was made from")
            return plain
        # A second copy, of the structure only, swaps each weight wherever a list or a closure refers to it.
        frozen = _with_frozen_weights(plain, precision)
        for module in frozen.modules():
            pruning.apply_once(module)

    entries.install(frozen, skips_padding=skip_padding, precision=precision)
    overrides = {name: partial(method, frozen) for name, method in _OVERRIDES.items()}
    overrides["train"] = partial(_train, frozen, modes=[(module, module.training) for module in frozen.modules()])
    vars(frozen).update(overrides)
    return frozen


freeze.__module__ = "sparsenn.torch"  # by which a pickle names it
