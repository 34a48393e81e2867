"""Which keywords a model's own code reads.

Transformers hands a call's unknown keywords down to every layer, where most end unread in a `**kwargs`. heedful may
ignore just those. The answer errs towards "read", which only costs the fast path.
"""

import dis
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from heedful._frameworks.transformers import function_behind


def _strings_in(value: Any) -> list[str]:
    members = value if isinstance(value, tuple | list | set | frozenset) else (value,)
    return [member for member in members if isinstance(member, str)]


def _read_by_code(code: CodeType) -> set[str]:
    """Each name that it spells as a string, as in `kwargs.get("seq_idx")`, and each parameter that it uses.

    A parameter that is only handed on, as in `f(mask=mask)`, is loaded as often as it is spelled. The callee decides.
    """
    loaded, spelled = Counter[str](), Counter[str]()
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasconst:
            spelled.update(_strings_in(code.co_consts[step.arg or 0]))
        elif "LOAD_" in step.opname and step.opcode in (*dis.haslocal, *dis.hasfree):
            loaded.update(_strings_in(step.argval))
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    read = spelled.keys() - parameters | {name for name in parameters if loaded[name] != spelled[name]}
    return read.union(*(_read_by_code(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _referred_to(function: FunctionType, owner: type | None) -> Iterator[Any]:
    """The globals and the methods that it names, and what its closure holds, such as the function that it decorates."""
    for name in function.__code__.co_names:
        yield function_behind(function.__globals__.get(name))
        yield from (vars(base).get(name) for base in (owner.__mro__ if owner else ()))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name != "__class__":
            yield cell.cell_contents


@functools.lru_cache(1024)
def keywords_read_by(function: Any, owner: type | None = None) -> frozenset[str]:
    """By this function, which may be a method of `owner`, and by all of its own library's that it can reach."""
    if not isinstance(function, FunctionType):
        return frozenset()
    libraries = "transformers.", f"{function.__module__}."
    reached, read = [function], set[str]()
    for each in reached:
        read |= _read_by_code(each.__code__)
        for value in _referred_to(each, owner):
            read.update(_strings_in(value))
            if (
                isinstance(value, FunctionType)
                and f"{value.__module__}.".startswith(libraries)
                and value not in reached
            ):
                reached.append(value)
    return frozenset(read)


def keyword_refusal(keywords: dict[str, Any], taken: frozenset[str], is_read: Callable[[str], bool]) -> str | None:
    """heedful obeys those that are `taken`. It may ignore another only if the model's own code does."""
    for name, value in keywords.items():
        if value is not None and name not in taken and is_read(name):
            return f"heedful does not take its argument `{name}`"
    return None
