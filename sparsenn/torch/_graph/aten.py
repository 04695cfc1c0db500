"""Finds the ATen calls that each node of Dynamo's graph makes, by running it again on its fake operands.

A model may spell one op as a function, a method or an operator. In ATen it has one name, and a schema that says what
it writes to and what it aliases. `make_fx` would find the same calls, but it patches `nn.Module` for the whole process
while it traces, and so for every thread that is serving. A dispatch mode belongs to its own thread.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)
_NOT_NAMES = ("_modules", "__self__", "getattr", "L", "function", "_encoder")


class AtenCall(NamedTuple):
    op: Any
    arguments: dict[str, Any]  # those that were given, by their names in the schema
    result: Any

    @property
    def name(self) -> str:
        """The op's name, which for one that works in place is that of its twin that doesn't."""
        return _name_of(self.op)

    @property
    def first(self) -> Any:
        return next(iter(self.arguments.values()), None)

    @property
    def operands(self) -> list[Tensor]:
        return tensors_in(list(self.arguments.values()))

    @property
    def written(self) -> list[Tensor]:
        """The operands that it writes to, by its schema."""
        if self.name.endswith("dropout") and not self.arguments.get("train", True):
            return []
        return tensors_in([self.arguments.get(name) for name in _written_names(self.op)])

    @property
    def may_have_undeclared_writes(self) -> bool:
        """Whether it is another library's, or like batch norm may write to an operand that its schema doesn't mark."""
        return _may_have_undeclared_writes(self.op)

    @property
    def may_return_a_view(self) -> bool:
        """Whether its result may share its first operand's memory. For `reshape` that depends on the real strides."""
        if not any(result.alias_info is not None for result in self.op._schema.returns):
            return False
        return self.name != "to" or self.result.dtype == self.first.dtype


class NodeCalls(NamedTuple):
    calls: list[AtenCall]
    result: Any  # new fake tensors, not the node's example; but an operand that is returned is that operand's example


class ChangesShapes(BaseException):
    """A call may change a tensor's shape in place, so an example may show a shape that its value only gets later.

    It isn't an `Exception`, so that it passes the handler of calls that merely fail.
    """


@cache
def _name_of(op: OpOverload) -> str:
    name: str = op.overloadpacket.__name__
    return name.strip("_") if name.startswith("__") else name.removesuffix("_")


@cache
def _written_names(op: OpOverload) -> list[str]:
    return [each.name for each in op._schema.arguments if each.alias_info is not None and each.alias_info.is_write]


@cache
def _may_have_undeclared_writes(op: OpOverload) -> bool:
    if op.namespace != "aten" or torch.Tag.maybe_aliasing_or_mutating in op.tags:
        return True
    return not _written_names(op) and bool(torch._C._SchemaInfo(op._schema).is_mutable())


def example(node: fx.Node) -> Any:
    """Return Dynamo's stand-in for a node's value, with its type and its symbolic sizes."""
    return node.meta.get("example_value")


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def layer_of(node: fx.Node) -> str:
    """Return the name of the innermost module whose code made the call, as far as Dynamo knows it."""
    # A path reads like `L['function'].__self__.layers[0]`, and a global module's starts with `G`.
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if not path.startswith("G")]
    return ".".join([word for word in re.findall(r"\w+", paths[-1] if paths else "") if word not in _NOT_NAMES])


def name_of(node: fx.Node) -> str:
    """Return the name of the function or method that a node calls."""
    return getattr(node.target, "__name__", str(node.target))


def is_parameter(node: fx.Node) -> bool:
    """Return whether a node is one of the model's own tensors, which seldom move between calls."""
    value = example(node)
    if node.op != "placeholder" or not isinstance(value, Tensor) or any(type(size) is not int for size in value.shape):
        return False
    is_registered = isinstance(value, torch.nn.Parameter) and "_parameters_" in node.name  # and not an argument
    return is_registered or "_buffers_" in node.name


def _is_builtin_call(node: fx.Node) -> bool:
    """Return whether it calls PyTorch's or Python's own code, as against the user's."""
    if node.op == "call_method":
        return isinstance(example(node.args[0]), (Tensor, *_NUMBERS))  # type: ignore[arg-type]
    if node.op != "call_function" or isinstance(node.target, HigherOrderOperator):
        return False
    is_a_method = getattr(node.target, "__objclass__", None) is torch._C.TensorBase
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return is_a_method or package in ("torch", "_operator", "math", "builtins")


def is_size_arithmetic(node: fx.Node) -> bool:
    """Return whether a node only reads a tensor's sizes, or computes with numbers."""
    if not _is_builtin_call(node) or not isinstance(example(node), _NUMBERS):
        return False
    return reads_sizes(node) or all(isinstance(example(used), _NUMBERS) for used in node.all_input_nodes)


def reads_sizes(node: fx.Node) -> bool:
    """Return whether a node reads a tensor's shape, one of its sizes or their product."""
    is_shape = node.target is getattr and node.args[1] == "shape"
    is_query = node.op == "call_method" and node.target in ("size", "numel")
    if not (is_shape or is_query or node.target is torch.ops.aten.sym_size.int):
        return False
    return isinstance(node.args[0], fx.Node) and isinstance(example(node.args[0]), Tensor)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[AtenCall] = []
        self._dispatch_keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record below autograd, where a composite op such as `linear` arrives whole.

        `with self` would set flags for all threads.
        """
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            with torch._C._AutoDispatchBelowADInplaceOrView():
                yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = op._schema.arguments
        if op is torch.ops.aten.detach_.default:  # which `torch.tensor` calls, and which changes no value
            return args[0]
        if torch.Tag.inplace_view in op.tags or any(each.is_out for each in schema):
            raise ChangesShapes
        writes_only_self = bool(schema) and _written_names(op) == [schema[0].name]
        if writes_only_self and isinstance(args[0], Tensor):
            result = args[0]
        else:  # just as Dynamo ran it, so that it needs no guard that Dynamo hasn't made
            with torch._C._ForceDispatchKeyGuard(*self._dispatch_keys), enable_python_dispatcher():
                result = op(*args, **kwargs)
        if tensors_in(result) or _written_names(op):
            arguments = {each.name: value for each, value in zip(schema, args, strict=False)}
            self.calls.append(AtenCall(op, arguments | kwargs, result))
        return result


def _calls_of(node: fx.Node) -> NodeCalls | None:
    is_a_store = name_of(node) == "setitem"
    if (
        not _is_builtin_call(node)
        or not (tensors_in(example(node)) or is_a_store)
        or node.meta.get("unbacked_bindings")
    ):
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), example)
    function = node.target
    if isinstance(function, str):  # a method
        function = getattr(args[0], function)
        args = args[1:]
    recorder = _Recorder()
    try:
        with recorder.recording():
            result = function(*args, **kwargs)
    except Exception:  # it is then PyTorch's, and nothing is assumed of it
        return None
    return NodeCalls(recorder.calls, result)


def find_calls(graph: fx.Graph) -> dict[fx.Node, NodeCalls]:
    """Return the calls of each node that has tensors for its result, and whose calls can be known."""
    examples = [tensor for node in graph.nodes for tensor in tensors_in(example(node))]
    fake_mode = next((tensor.fake_mode for tensor in examples if isinstance(tensor, FakeTensor)), nullcontext())
    with fake_mode:
        found = {node: _calls_of(node) for node in graph.nodes}
    return {node: calls for node, calls in found.items() if calls is not None}
