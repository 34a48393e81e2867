"""`@helper` and `@primitive`: functions that kernels can call, typed by their annotations.

In a kernel `int` is int64 and `float` is float32.
"""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar, cast

from llvmlite import ir

from heedful._cpu.compiler.private import define, define_function, define_type, types_of
from heedful._cpu.variant import current_variant

P = ParamSpec("P")
R = TypeVar("R")
Builder: TypeAlias = ir.IRBuilder
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()


def machine_type(llvm_type: ir.Type) -> Callable[[type[R]], type[R]]:
    """Let the decorated class stand for values of `llvm_type` in kernels."""

    def register(python_class: type[R]) -> type[R]:
        define_type(python_class, llvm_type)
        return python_class

    return register


def primitive(emit: Callable[Concatenate[Builder, P], R]) -> Callable[P, R]:
    """A function that emits its own IR. It receives the builder, then its arguments as LLVM values."""
    result, (_, *parameters) = types_of(emit)
    define(emit, result, parameters, emit)
    return cast(Callable[P, R], emit)


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """A kernel function. It is compiled once and really called, which keeps kernels quick to build."""
    define_function(function, lambda: function, "noinline")
    return function


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """A small kernel function, copied into its callers."""
    define_function(function, lambda: function, "alwaysinline")
    return function


def for_each_product(**bodies: Callable[P, R]) -> Callable[P, R]:
    """A function that stands for the body named after the kernel's product. The others are not even translated."""
    model = next(iter(bodies.values()))

    @functools.wraps(model)
    def chosen(*arguments: P.args, **keywords: P.kwargs) -> R:
        raise TypeError(f"{model.__name__} runs only in a kernel")

    define_function(chosen, lambda: bodies[current_variant().product], "noinline")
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
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return builder.call(function, args)
