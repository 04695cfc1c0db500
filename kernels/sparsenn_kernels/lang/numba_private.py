"""Everything that we use of Numba beyond its public interface. Check this file before raising the cap on Numba.

Numba makes each function a library of its own: it optimises it together with everything that it calls, emits
machine code for it, and does both again for each caller. Here a function only passes through Numba's front end
and type inference, and is lowered to unoptimised LLVM IR. A kernel is then optimised and emitted once, whole.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import Any

from llvmlite import binding
from numba import types
from numba.core import (
    analysis,
    callconv,
    compiler,
    errors,
    funcdesc,
    ir_utils,
    lowering,
    rewrites,
    ssa,
    typed_passes,
    typing,
)
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

compiler_lock = global_compiler_lock
"""Held for every call into Numba or LLVM."""


def target() -> tuple[str, str, str]:
    """The triple, CPU name and feature list that Numba targets."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


def target_machine() -> Any:
    return cpu_target.target_context.codegen()._tm


def load_object(code: bytes, symbol: str) -> int:
    """Links an object file into this process for good, and returns the address of one of its functions."""
    engine = cpu_target.target_context.codegen()._engine._ee
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))


def value_type(numba_type: Any) -> Any:
    return cpu_target.target_context.get_value_type(numba_type)


def new_module(name: str) -> Any:
    return cpu_target.target_context.create_module(name)


def register(
    function: Any,
    result_type: Callable[[tuple[Any, ...]], Any],
    lower: Callable[[Any, Any, Any, Any], Any],
    patterns: tuple[tuple[Any, ...], ...] = ((types.VarArg(types.Any),),),
    keeps_constants: bool = False,
    parameters: inspect.Signature | None = None,
) -> None:
    """Lets kernels call `function`. `result_type` returns None for argument types that it doesn't take.

    With `parameters`, a call may use keywords and defaults.
    """

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        key = staticmethod(function)
        prefer_literal = keeps_constants

        def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            if parameters is not None:
                arguments = templates.fold_arguments(
                    parameters,
                    arguments,
                    keywords,
                    lambda index, parameter, given: given,
                    lambda index, parameter, default: types.Omitted(default),
                    lambda index, parameter, rest: types.StarArgTuple(rest),
                )
            elif keywords:
                raise errors.TypingError(f"{function.__name__} takes only positional arguments")
            result = result_type(tuple(arguments))
            return None if result is None else templates.signature(result, *arguments).replace(pysig=parameters)

    templates.infer_global(function, types.Function(Template))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


class _Remembering(types.Function):  # type: ignore[misc]
    """Numba would try every template of `+` again for each `+`, several times over."""

    @cached_property
    def _known(self) -> dict[Any, Any]:
        return {}

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        key = (*arguments, *dict(keywords).items())
        if key not in self._known:
            self._known[key] = super().get_call_type(context, arguments, keywords)
        return self._known[key]


register_model(_Remembering)(models.OpaqueModel)


@cache
def _remembering(function_type: Any) -> Any:
    return _Remembering(function_type.templates)


class _TypingContext(typing.Context):  # type: ignore[misc]
    def resolve_value_type(self, value: Any) -> Any:
        found = super().resolve_value_type(value)
        return _remembering(found) if type(found) is types.Function else found

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if isinstance(function, _Remembering):
            with suppress(errors.TypingError):
                return function.get_call_type(self, arguments, keywords)
        return super().resolve_function_type(function, arguments, keywords)


@cache
def _context() -> Any:
    # Kernels allocate nothing, so they need no reference counting. No fastmath: it would delete NaN checks.
    return cpu_target.target_context.subtarget(
        typing_context=_TypingContext(),
        enable_nrt=False,
        fastmath=False,
        error_model=callconv.create_error_model("numpy", cpu_target.target_context),
    )


@contextmanager
def compiling() -> Iterator[Any]:
    """Yields the context in which `Typed` functions are made and called."""
    context, flags = _context(), compiler.Flags()
    flags.error_model, flags.nrt = "numpy", False
    context.refresh()  # takes in what has been registered since the last time
    with ConfigStack().enter(flags):
        yield context


def _front_end(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Numba's IR of a function, after the few of its passes that kernels need."""
    code = compiler.run_frontend(function)
    analysis.rewrite_semantic_constants(code, arguments)  # len(a_tuple)
    analysis.dead_branch_prune(code, arguments)
    state = compiler.StateDict(func_ir=code, args=arguments, typemap=None, calltypes=None)
    rewrites.rewrite_registry.apply("before-inference", state)  # a_tuple[0]
    code = ssa.reconstruct_ssa(code)  # a variable that changes its type
    code._definitions = ir_utils.build_definitions(code.blocks)
    return code


class Typed:
    """A Python function with its argument types. It stands in for Numba's library while it is lowered."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], is_inlined: bool) -> None:
        context, self._code, self._links = _context(), _front_end(function, arguments), list[Any]()
        found = typed_passes.type_inference_stage(context.typing_context, context, self._code, arguments, None)
        self.result = found.return_type
        self._description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            self._code, found.typemap, self.result, found.calltypes, context.mangler, is_inlined, False, ()
        )

    def call(self, context: Any, builder: Any, values: Any) -> Any:
        """Emits a call. Returns Numba's status, and the result."""
        callee = context.declare_function(builder.module, self._description)
        return context.call_conv.call_function(builder, callee, self.result, self._description.argtypes, values)

    def call_from_helper(self, context: Any, builder: Any, values: Any) -> Any:
        context.add_linking_libs([self])
        status, result = self.call(context, builder, values)
        with builder.if_then(status.is_error, likely=False):
            context.call_conv.return_status_propagate(builder, status)
        return result

    def create_ir_module(self, name: str) -> Any:
        return new_module(name)

    def add_linking_library(self, library: Any) -> None:
        self._links.append(library)

    @cached_property
    def _module(self) -> Any:
        """Lowered only now, since type inference also tries helpers on types that it later widens."""
        context = _context()
        code = typed_passes.PreLowerStripPhis()._strip_phi_nodes(self._code)
        with context.push_code_library(self):
            lower = lowering.Lower(context, self, self._description, code, metadata={})
            lower.lower_normal_function(self._description)
        return binding.parse_assembly(str(lower.module))

    def modules(self) -> list[Any]:
        """The LLVM modules of this function and of all that it calls."""
        found, pending = {}, list[Any]([self])
        while pending:
            if (library := pending.pop()) in found:
                continue
            if isinstance(library, Typed):
                found[library] = library._module
                pending += library._links
            else:  # one of Numba's own implementations
                found[library] = library._get_module_for_linking()
        return list(found.values())
