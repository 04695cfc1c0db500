"""What PyTorch is doing around a call. All that the adapter reads of PyTorch's private state is read here."""

import sys
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch._functorch import config as compiler_config
from torch._guards import CompileContext, TracingContext
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

Function = TypeVar("Function", bound=Callable[..., Any])

PLAIN = (Tensor, torch.nn.Parameter)
SYMBOLIC = (FakeTensor, FunctionalTensor)  # what tracers hold in place of data

is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
frame_compiler: Callable[[], Any] = get_eval_frame_callback  # set within compiled code, even between its graphs
function_modes: Callable[[], int] = torch._C._len_torch_function_stack
hidden_from_modes: Callable[[], Any] = torch._C.DisableTorchFunction
pop_function_mode: Callable[[], Any] = torch._C._pop_torch_function_stack
push_function_mode: Callable[[Any], None] = torch._C._push_on_torch_function_stack
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
suggested_format: Callable[[Tensor], torch.memory_format] = suggest_memory_format
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_has_func_transform = torch._C._are_functorch_transforms_active


def is_in_torch_dispatch_mode() -> bool:
    """Return whether this thread has a dispatch mode. PyTorch's function of this name answers for the whole process."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)


def is_compiling() -> bool:
    """Return whether this thread is compiling or exporting. `torch.compiler.is_compiling` answers for the process."""
    if torch.compiler.is_dynamo_compiling() or CompileContext.try_get() is not None:
        return True
    return torch.compiler.is_compiling() and (TracingContext.try_get() is not None or is_in_torch_dispatch_mode())


def top_function_mode() -> Any:
    return torch._C._get_function_stack_at(function_modes() - 1)


def never_compiled_alone(function: Function) -> Function:
    """The compiler still follows calls into it. Every module shares its code, and would use up one budget of graphs."""
    skip_code(function.__code__)
    return function


def is_compiled(module: torch.nn.Module) -> bool:
    return isinstance(module, OptimizedModule) or vars(module).get("_compiled_call_impl") is not None


def is_scripted(module: torch.nn.Module) -> bool:
    return isinstance(module, getattr(getattr(torch, "jit", None), "ScriptModule", ()))


def is_unchanged(kind: type[torch.nn.Module]) -> bool:
    """Whether a class's `forward` is as it was written. `functools.wraps` can't copy what is checked here."""
    owner: Any = next(base for base in kind.__mro__ if "forward" in vars(base))
    code, names = getattr(owner.forward, "__code__", None), getattr(owner.forward, "__globals__", {})
    is_named_alike = code is not None and code.co_qualname == f"{owner.__qualname__}.forward"
    return is_named_alike and names.get("__name__") == owner.__module__


def is_plain(value: Any) -> TypeGuard[Tensor]:
    return type(value) in PLAIN and not value.is_nested


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_attention_chosen() -> bool:
    """Whether `sdpa_kernel` has turned off either of the CPU's backends."""
    return not (torch._C._get_flash_sdp_enabled() and torch._C._get_math_sdp_enabled())


def is_unusual() -> bool:
    """Whether anything but autograd may be following the calls. If not, a plain tensor is just its data."""
    return is_in_torch_dispatch_mode() or _has_func_transform() or forward_ad._current_level >= 0 or is_jit_tracing()


def is_transformed() -> bool:
    return _has_func_transform() or is_in_forward_mode()


def is_recorded() -> bool:
    """Whether a compiler, a tracer or another dispatch mode must see the call as an operator."""
    return is_compiling() or is_in_torch_dispatch_mode()


def is_in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def has_memory_budget() -> bool:
    return bool(compiler_config.activation_memory_budget < 1)


def is_batched(tensor: Tensor) -> bool:
    """As the upstream gradients are under `is_grads_batched=True`, which isn't a `torch.func` transform."""
    return bool(torch._C._functorch.is_legacy_batchedtensor(tensor))


def _is_dual(tensor: Tensor) -> bool:
    return is_compiling() or (tensor.layout == torch.strided and forward_ad.unpack_dual(tensor).tangent is not None)  # type: ignore[no-untyped-call]


def _has_own_rules(kind: Any) -> bool:
    """Whether a class changes what PyTorch's functions do, so that its memory isn't the whole story."""
    if kind in PLAIN or kind in SYMBOLIC or not hasattr(kind, "__torch_function__"):
        return False
    if not issubclass(kind, Tensor) or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return True
    return next(base for base in kind.__mro__ if "__torch_function__" in vars(base)) not in PLAIN


def obstacle(values: list[Any]) -> str | None:
    """What, if anything, only PyTorch's own function can serve."""
    for value in values:
        if _has_own_rules(type(value)):
            return f"with a {type(value).__name__}"
    if _has_func_transform():
        return "under a torch.func transform"
    if is_in_forward_mode() and any(_is_dual(value) for value in values if isinstance(value, Tensor)):
        return "under forward-mode differentiation"
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        return "in an ONNX export"
    return "under torch.jit.trace" if not is_compiling() and is_jit_tracing() else None


def result_class(tensors: list[Tensor]) -> type[Tensor] | None:
    for tensor in tensors:
        if type(tensor) is not Tensor and not isinstance(tensor, (torch.nn.Parameter, *SYMBOLIC)):
            return type(tensor)
    return None


def refuse_tracer(op: str) -> None:
    """Before a call that no operator can stand for, whose result a tracer would take for a constant."""
    if not torch.compiler.is_dynamo_compiling() and (is_compiling() or get_proxy_mode() is not None):
        raise RuntimeError(
            f"sparsenn.torch.{op} can't be traced or exported with a sparse tensor or sites, nor within forward-mode "
            "differentiation; pass dense tensors, or use torch.compile"
        )


def convolves_channels_last(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> bool:
    """Whether PyTorch's result would be so. Some of its backends ignore their operands' layouts."""
    backend = torch._C._select_conv_backend(input, weight, bias, *geometry)
    return torch._C._conv_determine_backend_memory_format(input, weight, backend) != torch.contiguous_format


def fuses_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]) -> bool:
    """Whether PyTorch would take its fused kernel for this call, without dropout."""
    backend = torch._fused_sdp_choice(query, key, value, mask, enable_gqa=options.get("enable_gqa", False))
    return bool(backend != torch.nn.attention.SDPBackend.MATH.value)


def never_compiled(function: Function) -> Function:
    """Another's compiler breaks its graph here. Ours is turned on again within."""
    return torch.compiler.disable(function)  # type: ignore[no-untyped-call,no-any-return]


def is_being_lowered() -> bool:
    """Whether a compiler's backend, and not only Dynamo, is following the calls."""
    return get_proxy_mode() is not None


def graph_break(module: torch.fx.GraphModule) -> str | None:
    """Why Dynamo ended a graph before its function's end."""
    cause: Any = module.compile_subgraph_reason
    return cause.reason.strip().splitlines()[0] if cause.graph_break else None


def has_global_hooks() -> bool:
    """Return whether any forward hook is registered for all modules."""
    hooks = torch.nn.modules.module
    return bool(hooks._global_forward_pre_hooks or hooks._global_forward_hooks)


def is_outermost(name: str) -> bool:
    """Whether the graph that Dynamo is handing over starts in a function whose name starts so."""
    return bool(TracingContext.get().traced_code[0].co_name.startswith(name))
