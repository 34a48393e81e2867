"""Seeing in microseconds that a plain function would do what it did before. Any other must be recorded again."""

import sys
import types
from typing import Any, NamedTuple

from heedful._frameworks import front_end

_PLAIN_MODULES = "math", "numpy", "torch", "jax.numpy"
_LARGEST_COPY = 2**24  # entries


class Snapshot(NamedTuple):
    variables: list[Any]
    copies: list[tuple[Any, Any]]  # each tensor among them, and its values


def _variables(function: Any) -> list[Any] | None:
    """All that it can read, unless it has functions of its own or one of its variables has been deleted."""
    if type(function) is not types.FunctionType or types.CodeType in map(type, function.__code__.co_consts):
        return None
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        return None
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    return [*cells, *named, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _is_constant(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return value.__name__ in _PLAIN_MODULES
    jax = sys.modules.get("jax")
    return type(value) in (bool, int, float, str, types.NoneType) or (jax is not None and isinstance(value, jax.Array))


def _is_readable_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor:
        return False
    arrays: Any = front_end("torch")
    return value.is_cpu and arrays.holds_its_values(value) and not arrays.is_traced()


def snapshot_of(function: Any) -> Snapshot | None:
    variables = _variables(function)
    if variables is None:
        return None
    others = [x for x in variables if not _is_constant(x)]
    if not all(_is_readable_tensor(x) and x.numel() <= _LARGEST_COPY for x in others):
        return None
    return Snapshot(variables, [(x, x.detach().clone()) for x in others])


def is_unchanged(function: Any, snapshot: Snapshot | None) -> bool:
    """False if it cannot tell."""
    variables = _variables(function)
    if snapshot is None or variables is None or list(map(id, variables)) != list(map(id, snapshot.variables)):
        return False
    return all(_is_readable_tensor(x) and x.dtype == old.dtype and x.equal(old) for x, old in snapshot.copies)
