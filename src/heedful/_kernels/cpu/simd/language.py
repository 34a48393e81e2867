"""`@helper` and `@primitive`: functions that kernels can call, typed by their annotations.

In a kernel `int` is int64 and `float` is float32. Numba only translates each helper to unoptimised IR;
`build` then optimises the whole kernel once, which is several times faster than Numba's own function-by-function JIT.
"""

import functools
import typing
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from llvmlite import ir
from numba.core import compiler, types
from numba.core.codegen import CodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.types.containers import BaseTuple
from numba.core.typing.templates import ConcreteTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

P = ParamSpec("P")
R = TypeVar("R")
Builder: TypeAlias = ir.IRBuilder
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()


class MachineType(types.Type):
    """Numba's view of a Python class whose instances are single LLVM values."""

    def __init__(self, python_class: type, llvm_type: ir.Type) -> None:
        super().__init__(f"{python_class.__module__}.{python_class.__name__}")
        self.python_class = python_class
        self.llvm_type = llvm_type


register_model(MachineType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm_type))
NUMBA_TYPES: dict[Any, Any] = {
    int: types.int64,
    float: types.float32,
    bool: types.boolean,
    type(None): types.none,
}


def machine_type(llvm_type: ir.Type) -> Callable[[type[R]], type[R]]:
    """Let the decorated class stand for values of `llvm_type` in kernels."""

    def register(python_class: type[R]) -> type[R]:
        NUMBA_TYPES[python_class] = MachineType(python_class, llvm_type)
        return python_class

    return register


def numba_type(annotation: Any) -> Any:
    if typing.get_origin(annotation) is tuple:
        return BaseTuple.from_types([numba_type(member) for member in typing.get_args(annotation)])
    return NUMBA_TYPES[annotation]


def _signature_of(function: Callable[..., Any], skip: int = 0) -> Any:
    annotations = typing.get_type_hints(function)
    result = annotations.pop("return")
    return signature(numba_type(result), *map(numba_type, list(annotations.values())[skip:]))


def define(key: Any, call_signature: Any, lower: Callable[..., Any]) -> None:
    """Teach Numba that calling `key` has this signature, and is emitted by `lower(context, builder, args)`."""
    template = type("Template", (ConcreteTemplate,), {"key": key, "cases": [call_signature]})
    infer_global(key, types.Function(template))

    def implementation(context: Any, builder: Builder, _: Any, args: Any) -> Any:
        result = lower(context, builder, args)
        return context.get_dummy_value() if call_signature.return_type == types.none else result

    lower_builtin(key, *call_signature.args)(implementation)


def primitive(emit: Callable[Concatenate[Builder, P], R]) -> Callable[P, R]:
    """A function that emits its own IR. It receives the builder, then its arguments as LLVM values."""
    body: Callable[..., R] = emit
    define(emit, _signature_of(emit, skip=1), lambda _, builder, args: body(builder, *args))
    return typing.cast(Callable[P, R], emit)


class Translation(CodeLibrary):  # type: ignore[misc]
    """One helper's IR, kept as it was generated, with the helpers that it calls."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.modules: list[ir.Module] = []
        self.callees: list[Translation] = []
        self.descriptor: Any = None

    def add_ir_module(self, ir_module: ir.Module) -> None:
        self.modules.append(ir_module)

    def add_linking_library(self, library: Any) -> None:
        if isinstance(library, Translation):
            self.callees.append(library)
        elif library.name != "nrt":  # Numba offers its reference counting to every function; kernels use none
            raise TypeError(f"{self.name} calls {library.name}, which is neither a @helper nor a @primitive")

    def finalize(self) -> None:
        """Nothing is optimised or linked until the whole kernel is known."""

    def get_function(self, name: str) -> ir.Function:
        return self.modules[0].get_global(name)

    def get_llvm_str(self) -> str:
        return "\n".join(map(str, self.modules))

    def get_asm_str(self) -> str:
        raise TypeError("a translation holds IR only; `build.assembly` gives a whole kernel's machine code")

    def reachable(self, seen: set["Translation"]) -> Iterator["Translation"]:
        if self not in seen:
            seen.add(self)
            yield self
            for callee in self.callees:
                yield from callee.reachable(seen)


@functools.cache
def translate(function: Callable[..., Any], attribute: str | None = None) -> Translation:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.error_model = "numpy"
    call_signature, translation = _signature_of(function), Translation(function.__name__)
    with global_compiler_lock:
        translation.descriptor = compiler.compile_extra(
            cpu_target.typing_context,
            cpu_target.target_context,
            function,
            call_signature.args,
            call_signature.return_type,
            flags,
            locals={},
            library=translation,
        ).fndesc
    if attribute:
        translation.get_function(translation.descriptor.mangled_name).attributes.add(attribute)
    return translation


def _helper(function: Callable[P, R], attribute: str) -> Callable[P, R]:
    call_signature = _signature_of(function)

    def lower(context: Any, builder: Builder, args: Any) -> Any:
        translation = translate(function, attribute)
        context.add_linking_libs([translation])
        return context.call_internal_no_propagate(builder, translation.descriptor, call_signature, args)[1]

    define(function, call_signature, lower)
    return function


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """A kernel function. It is compiled once and really called, which keeps kernels quick to build."""
    return _helper(function, "noinline")


def inline(function: Callable[P, R]) -> Callable[P, R]:
    """A small kernel function, copied into its callers."""
    return _helper(function, "alwaysinline")


def intrinsic(builder: Builder, name: str, result: ir.Type, *args: Any) -> Any:
    """Call an LLVM intrinsic or a C library function."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return builder.call(function, args)
