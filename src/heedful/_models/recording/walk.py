"""Finding all that a recording may have read.

A *walk* starts at the module, and at the globals of the code that ran. It follows every name that this code uses, and
describes what it finds. Two walks with equal descriptions have found objects that the code cannot tell apart.
"""

import array
import builtins
import contextvars
import dis
import enum
import functools
import gc
import importlib.util
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.storage import PLAIN_TYPES
from heedful._models.patches import MEMORY
from heedful._models.weights.tensors import PackedWeight

VALUES = type(None), bool, int, float, str, bytes, torch.dtype, torch.device, enum.Enum, range
# What can change without a trace, and is read without a call.
_OPAQUE = np.ndarray, bytearray, array.array, memoryview, threading.local
_ALWAYS_READ = {
    "forward",
    "config",
    "__call__",
    "__getattr__",
    "__getattribute__",
    "__getitem__",
    *private.NAMES_OF_A_CALL,
}
_CONTAINERS = dict, list, tuple, set, frozenset, deque, OrderedDict
_LIBRARIES = {"torch", "transformers", "kernels", "heedful", "numpy", *sys.stdlib_module_names}
_CACHED_FUNCTION = type(functools.cache(len))
_MOST_MEMBERS = 1024
_IS_MUTABLE_TYPE = 1 << 9  # CPython's flag for one on the heap


def is_a_librarys(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES


class Reads:
    """The code that a recording ran, and the names in it."""

    def __init__(self) -> None:
        self.globals: dict[CodeType, dict[str, Any]] = {}
        self.names = set(_ALWAYS_READ)
        self.variables: list[contextvars.ContextVar[Any]] = []

    def values_of_variables(self) -> list[Any]:
        return [variable.get(None) for variable in self.variables]

    def add(self, code: CodeType, namespace: Any) -> None:
        if code not in self.globals:
            self.globals[code] = getattr(namespace, "original", namespace)
            self.names.update(code.co_names, [code.co_name], (x for x in code.co_consts if isinstance(x, str)))


@functools.lru_cache(1024)
def _imported_by(code: CodeType, package: str | None) -> list[str]:
    """The modules that its `import` statements can reach."""
    steps, names = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"], list[str]()
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (package or not level.argval):
            name = importlib.util.resolve_name("." * level.argval + step.argval, package)
            names += name, name.partition(".")[0]
    return names


class _Attributes:
    """A module's, by name, without holding the module."""

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = weakref.ref(module)

    def __getitem__(self, name: str) -> Any:
        return vars(self._module())[name]


class Walk:
    def __init__(self, module: nn.Module, reads: Reads) -> None:
        self._root, self._reads, self._names = module, reads, reads.names
        self.description: list[Any] = []
        self.seen: dict[int, int] = {}  # by id, each object's number
        self.places: dict[int, tuple[Any, Any]] = {}  # by its number, a table that holds a tensor, and its key
        self.modules: list[nn.Module] = []
        self.tables: list[dict[Any, Any]] = []  # in which every entry counts
        self.settings: list[dict[str, Any]] = []  # the same, for the attributes of an object that holds no weight
        self.namespaces: dict[int, tuple[dict[str, Any], set[str]]] = {}  # in which only these names count
        self.containers: list[Any] = []
        self.cells: list[Any] = []
        self.functions: list[FunctionType] = []
        self.partials: list[functools.partial[Any]] = []
        self.closures: set[CodeType] = set()
        self.unwatchable: str | None = None
        self._alive: list[Any] = []  # so that no id is used twice
        self._members((module, Tensor, *private.global_hook_tables(), *reads.values_of_variables()))
        for code, namespace in reads.globals.items():
            self._namespace(namespace, set(code.co_names))
            self._namespace(vars(builtins), set(code.co_names))
            self._members(map(sys.modules.get, _imported_by(code, namespace.get("__package__"))))

    def has_found(self, value: Any) -> bool:
        tables = *self.tables, *self.settings, *map(vars, self.modules)
        return id(value) in self.seen or id(value) in self.namespaces or any(value is table for table in tables)

    def _members(self, values: Iterable[Any]) -> None:
        for value in values:
            self._visit(value)

    def _namespace(self, table: dict[str, Any], names: set[str]) -> None:
        _, known = self.namespaces.setdefault(id(table), (table, set()))
        new = names - known
        known |= new
        for name in sorted(table.keys() & new):
            self.description.append(name)
            self._visit(table.get(name), table, name)

    def _class_or_module(self, table: dict[str, Any], home: str) -> None:
        """Outside the libraries, a name may be computed, so it also counts what every name is bound to."""
        self._namespace(table, self._names)
        if "getattr" in self._names and not is_a_librarys(home):
            self.tables.append(table)
            entries = ((name, x) for name, x in list(table.items()) if not name.startswith("__"))
            self.description += [(name, x if isinstance(x, VALUES) else id(x)) for name, x in entries]

    def _entries(self, table: dict[Any, Any], holder: Any, is_followed: Any = None) -> None:
        for key, value in list(table.items()):
            if is_followed is None or (key != MEMORY and (isinstance(value, VALUES) or is_followed(key, value))):
                self.description.append(key if isinstance(key, VALUES) else id(key))
                self._visit(value, holder, key)

    def _attributes(self, value: Any, holder: Any) -> None:
        """A name may be computed, so all that is public and may hold a tensor counts."""
        self._visit(type(value))
        self._entries(
            vars(value),
            holder,
            lambda name, x: name in self._names or (name[0] != "_" and isinstance(x, Tensor | list | tuple | dict)),
        )

    def _module(self, module: nn.Module) -> None:
        self.modules.append(module)
        self._attributes(module, _Attributes(module))
        self._members(private.tables_of_parts(module))
        self._members(() if module is self._root else private.forward_hook_tables(module))

    def _function(self, function: FunctionType) -> None:
        self.description.append(function.__code__)
        if function.__code__ in self._reads.globals:
            self.functions.append(function)
            self.closures.add(function.__code__)
            self._members((function.__defaults__, function.__kwdefaults__))
            self.cells += function.__closure__ or ()
            self._members(gc.get_referents(*function.__closure__ or ()))
        else:
            self.description.append(function)
        if function.__dict__.keys() & self._names:
            self._namespace(function.__dict__, self._names)

    def _inside(self, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._module(value)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self.description.append(id(value))
            self._visit(type(value))
            for base in (base for base in value.__mro__ if base.__flags__ & _IS_MUTABLE_TYPE):
                self._class_or_module(gc.get_referents(vars(base))[0], base.__module__)
        elif isinstance(value, ModuleType):
            self._class_or_module(vars(value), vars(value).get("__name__", ""))
        elif isinstance(value, BuiltinFunctionType):
            self.description.append(value)
            self._visit(None if isinstance(value.__self__, ModuleType) else value.__self__)
        elif isinstance(value, MethodType | functools.partial | property | staticmethod | classmethod):
            self.partials += [value] if isinstance(value, functools.partial) else []
            self._members(gc.get_referents(value))
        elif isinstance(value, _CACHED_FUNCTION):  # its results, in an order that using them does not change
            self._members(sorted(gc.get_referents(value), key=id))
        elif isinstance(value, TypeVar):  # a decorator's closure may have one
            self.description.append(value)
        elif isinstance(value, weakref.ref):
            self._visit(value())
        elif isinstance(value, _OPAQUE) or hasattr(type(value), "__next__") or _is_of_numpys_random(value):
            self.unwatchable = type(value).__name__
        elif type(value) in _CONTAINERS:
            self._container(value)
        else:
            self._instance(value)

    def _instance(self, value: Any) -> None:
        has_dict = isinstance(getattr(value, "__dict__", None), dict)
        if has_dict:
            holds_weights = any(isinstance(x, Tensor | nn.Module) for x in vars(value).values())
            (self.tables if holds_weights else self.settings).append(vars(value))
            self._attributes(value, vars(value))
        else:
            self._visit(type(value))
        if isinstance(value, _CONTAINERS):
            self._container(value)
        elif getattr(type(value), "__slots__", ()):
            self.containers.append(value)
            self._members(x for x in gc.get_referents(value) if not (has_dict and x is vars(value)))
        elif not has_dict:  # one of Python's own, which may be a view of another
            self.description.append(id(value) if isinstance(value, Iterable) else value)
            self._members(gc.get_referents(value))

    def _container(self, value: Any) -> None:
        self.description.append(len(value))
        if len(value) > _MOST_MEMBERS:
            self.unwatchable = f"large {type(value).__name__}"
        elif isinstance(value, dict):
            self.tables.append(value)
            self._entries(value, value)
            if isinstance(value, OrderedDict) and len(value) > 1:  # reordering leaves its version as it was
                self.containers.append(value)
        else:
            self.containers += () if isinstance(value, tuple | frozenset) else (value,)
            self._members(list(value))

    def _visit(self, value: Any, table: Any = None, key: Any = None) -> None:
        if isinstance(value, VALUES):
            self.description += type(value), value
            if not hasattr(value, "__dict__") or isinstance(value, enum.Enum):
                return
        if id(value) in self.seen:
            self.description.append(self.seen[id(value)])
        else:
            number = self.seen[id(value)] = len(self.seen)
            self._alive.append(value)
            if isinstance(value, Tensor):
                self.places[number] = ([value], 0) if table is None else (table, key)
                self.description += _traits_of(value)
                if type(value) in PLAIN_TYPES:
                    self._namespace(vars(value), self._names)
            else:
                self._inside(value)


def _traits_of(x: Tensor) -> tuple[Any, ...]:
    if type(x) is PackedWeight:
        return x.packed.form, x.dtype, x.shape, x.is_transposed, len(x.views)
    is_plain = type(x) in PLAIN_TYPES and arrays.holds_its_values(x)
    return (type(x), x.dtype, x.device, x.shape, x.stride()) if is_plain else (type(x),)


def _is_of_numpys_random(value: Any) -> bool:
    return type(getattr(value, "__self__", value)).__module__.startswith("numpy.random")
