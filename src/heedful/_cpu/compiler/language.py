"""`@helper` and `@primitive`: functions that kernels can call, typed by their annotations.

In a kernel `int` is int64 and `float` is float32.
"""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.builder import Builder as Builder
from heedful._cpu.compiler.ir import F32 as F32
from heedful._cpu.compiler.ir import F64 as F64
from heedful._cpu.compiler.ir import I1 as I1
from heedful._cpu.compiler.ir import I8 as I8
from heedful._cpu.compiler.ir import I16 as I16
from heedful._cpu.compiler.ir import I32 as I32
from heedful._cpu.compiler.ir import I64 as I64
from heedful._cpu.compiler.library import ANY_PRODUCT, Shared, call_translated, signature_of
from heedful._cpu.compiler.types import LLVM_TYPES, CompileError, define
from heedful._cpu.variant import current_variant

P = ParamSpec("P")
R = TypeVar("R")


def current_product() -> str:
    """The one that the kernel is compiled for. A primitive may ask while it emits its code."""
    if current_variant() is ANY_PRODUCT:
        raise CompileError("it depends on the product, so no @shared function may call it")
    return current_variant().product


def machine_type(llvm_type: ir.Type) -> Callable[[type[R]], type[R]]:
    """Let the decorated class stand for values of `llvm_type` in kernels."""

    def register(python_class: type[R]) -> type[R]:
        LLVM_TYPES[python_class] = llvm_type
        return python_class

    return register


def primitive(emit: Callable[Concatenate[Builder, P], R]) -> Callable[P, R]:
    """A function that emits its own IR. It gets the builder, then its arguments as LLVM values or tuples of them."""
    result, (_, *parameters) = signature_of(emit)
    define(emit, result, parameters, emit)
    return cast(Callable[P, R], emit)


def _define_function(
    key: Callable[..., Any], model: Callable[..., Any], body: Callable[[], Any], how: str, home: Shared | None = None
) -> None:
    def emit(b: Builder, *arguments: Any) -> Any:
        return call_translated(b, b.module.translated(body(), how, home), model, arguments)

    define(key, *signature_of(model), emit)


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """A kernel function. It is compiled once and really called, which keeps kernels quick to build."""
    _define_function(function, function, lambda: function, "noinline")
    return function


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """A small kernel function, copied into its callers."""
    _define_function(function, function, lambda: function, "alwaysinline")
    return function


@functools.cache
def _unit_of(module: str) -> tuple[Shared, list[Callable[..., Any]]]:
    members: list[Callable[..., Any]] = []
    unit = Shared(module, lambda library: [library.translated(member, "noinline", unit) for member in members])
    return unit, members


def shared(function: Callable[P, R]) -> Callable[P, R]:
    """A helper that is compiled once for all kernels and products, in one unit with its module's other shared ones.

    LLVM does not see its callers, so it suits large helpers that gain nothing from their constant arguments.
    """
    if function.__qualname__ != function.__name__:
        raise CompileError(f"{function.__qualname__} cannot be @shared, since it is not at the top of its module")
    unit, members = _unit_of(function.__module__)
    members.append(function)
    _define_function(function, function, lambda: function, "noinline", unit)
    return function


def for_each_product(**bodies: Callable[P, R]) -> Callable[P, R]:
    """A function that stands for the body named after the kernel's product. The others are not even translated."""
    model = next(iter(bodies.values()))

    @functools.wraps(model)
    def chosen(*arguments: P.args, **keywords: P.kwargs) -> R:
        raise TypeError(f"{model.__name__} runs only in a kernel")

    _define_function(chosen, model, lambda: bodies[current_product()], "noinline")
    return chosen


def typed_like(model: Callable[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """For a generic function: parameters whose type is a TypeVar take that of `model`'s parameter of the same name."""

    def annotate(function: Callable[P, R]) -> Callable[P, R]:
        for name, kind in function.__annotations__.items():
            if isinstance(kind, TypeVar):
                function.__annotations__[name] = model.__annotations__[name]
        return function

    return annotate


def intrinsic(builder: Builder, name: str, result: ir.Type, *args: Any) -> Any:
    """Call an LLVM intrinsic or a C library function."""
    return builder.call(builder.module.external(name, result, [arg.type for arg in args]), args)
