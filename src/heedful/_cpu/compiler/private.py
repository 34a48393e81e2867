"""All that heedful takes from Numba's internals. Other files name types by their Python annotations.

Numba only translates each function to unoptimised IR. `build` then optimises the whole kernel once, which is several
times faster than Numba's own function-by-function JIT.
"""

import functools
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import compiler, types
from numba.core.codegen import CodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typeconv import Conversion
from numba.core.types.containers import BaseTuple
from numba.core.typing.templates import AttributeTemplate, ConcreteTemplate, infer_getattr, infer_global, signature
from numba.extending import (
    lower_builtin,
    lower_cast,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
)

from heedful._cpu.variant import Variant, current_variant


class _MachineType(types.Type):
    """Numba's view of a Python class whose instances are single LLVM values."""

    def __init__(self, python_class: type, llvm_type: ir.Type) -> None:
        super().__init__(f"{python_class.__module__}.{python_class.__name__}")
        self.python_class, self.llvm_type = python_class, llvm_type


class Fields(typing.Protocol):
    """How the attributes of a class that stands for a pointer are read and written."""

    kinds: dict[str, Any]

    def read(self, b: ir.IRBuilder, base: Any, name: str) -> Any: ...

    def write(self, b: ir.IRBuilder, base: Any, name: str, value: Any) -> None: ...


class _RecordType(_MachineType):
    def __init__(self, python_class: type, fields: Fields) -> None:
        super().__init__(python_class, ir.IntType(8).as_pointer())
        self.fields = fields

    def can_convert_to(self, typing_context: Any, other: Any) -> Any:
        is_base = isinstance(other, _RecordType) and issubclass(self.python_class, other.python_class)
        return Conversion.safe if is_base else None


_TYPES: dict[Any, Any] = {int: types.int64, float: types.float32, bool: types.boolean, type(None): types.none}
for _kind in _MachineType, _RecordType:
    register_model(_kind)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm_type))


def _numba_type(annotation: Any) -> Any:
    if typing.get_origin(annotation) is tuple:
        return BaseTuple.from_types([_numba_type(member) for member in typing.get_args(annotation)])
    if annotation not in _TYPES and hasattr(annotation, "_fields"):  # a NamedTuple, which is passed by value
        return BaseTuple.from_types(list(map(_numba_type, annotation.__annotations__.values())), annotation)
    return _TYPES[annotation]


def _signature(result: Any, parameters: Sequence[Any]) -> Any:
    return signature(_numba_type(result), *map(_numba_type, parameters))


def types_of(function: Callable[..., Any]) -> tuple[Any, list[Any]]:
    """Its result's and its parameters'."""
    annotations = typing.get_type_hints(function)
    return annotations.pop("return"), list(annotations.values())


def llvm_type_of(annotation: Any) -> ir.Type:
    return cpu_target.target_context.get_value_type(_numba_type(annotation))


def define_type(python_class: type, llvm_type: ir.Type) -> None:
    _TYPES[python_class] = _MachineType(python_class, llvm_type)


def define_alias(python_class: type, same_as: type) -> None:
    _TYPES[python_class] = _TYPES[same_as]


def define_record(python_class: type, fields: Fields) -> None:
    """It is accepted wherever a record that it derives from is."""
    _TYPES[python_class] = _RecordType(python_class, fields)


@infer_getattr
class _RecordFields(AttributeTemplate):  # type: ignore[misc]
    key = _RecordType

    def generic_resolve(self, kind: _RecordType, name: str) -> Any:
        return _numba_type(kind.fields.kinds[name]) if name in kind.fields.kinds else None


def _write_field(context: Any, b: ir.IRBuilder, call: Any, args: Any, name: str) -> None:
    fields, given_type = call.args[0].fields, call.args[1]
    fields.write(b, args[0], name, context.cast(b, args[1], given_type, _numba_type(fields.kinds[name])))


lower_getattr_generic(_RecordType)(lambda context, b, kind, base, name: kind.fields.read(b, base, name))
lower_setattr_generic(_RecordType)(_write_field)
lower_cast(_RecordType, _RecordType)(lambda context, b, own, base, value: value)


def _define(key: Any, call_signature: Any, lower: Callable[..., Any]) -> None:
    template = type("Template", (ConcreteTemplate,), {"key": key, "cases": [call_signature]})
    infer_global(key, types.Function(template))

    def implementation(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> Any:
        result = lower(context, builder, args)
        return context.get_dummy_value() if call_signature.return_type == types.none else result

    lower_builtin(key, *call_signature.args)(implementation)


def define(key: Any, result: Any, parameters: Sequence[Any], emit: Callable[..., Any]) -> None:
    """Calling `key` has these types, and its code is made by `emit(builder, *arguments)`."""
    _define(key, _signature(result, parameters), lambda _, builder, args: emit(builder, *args))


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

    def emit_call(self, builder: ir.IRBuilder, words: Sequence[Any]) -> None:
        """From another module, with as many of these pointers as it takes. An `int` parameter gets the address."""
        context, descriptor = cpu_target.target_context, self.descriptor
        pairs = zip(words, descriptor.argtypes, strict=False)
        arguments = [builder.ptrtoint(word, ir.IntType(64)) if kind == types.int64 else word for word, kind in pairs]
        callee = context.declare_function(builder.module, descriptor)
        context.call_conv.call_function(builder, callee, descriptor.restype, descriptor.argtypes, arguments)

    def reachable(self, seen: set["Translation"]) -> Iterator["Translation"]:
        if self not in seen:
            seen.add(self)
            yield self
            for callee in self.callees:
                yield from callee.reachable(seen)


def translate(function: Callable[..., Any], attribute: str) -> Translation:
    return _translate(function, attribute, current_variant())


@functools.cache
def _translate(function: Callable[..., Any], attribute: str, variant: Variant) -> Translation:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.error_model = "numpy"
    call_signature, translation = _signature(*types_of(function)), Translation(function.__name__)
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
    translation.get_function(translation.descriptor.mangled_name).attributes.add(attribute)
    return translation


def define_function(key: Callable[..., Any], body: Callable[[], Callable[..., Any]], attribute: str) -> None:
    """Calling `key` calls the translation of `body()`, which has the same types, and gets this LLVM attribute."""
    call_signature = _signature(*types_of(key))

    def lower(context: Any, builder: ir.IRBuilder, args: Any) -> Any:
        translation = translate(body(), attribute)
        context.add_linking_libs([translation])
        return context.call_internal_no_propagate(builder, translation.descriptor, call_signature, args)[1]

    _define(key, call_signature, lower)
