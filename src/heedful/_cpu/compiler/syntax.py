"""A function's syntax tree, and the names that it can see."""

import ast
import functools
import itertools
import linecache
from collections.abc import Iterator
from types import CodeType
from typing import Any

from heedful._cpu import sources
from heedful._cpu.compiler.types import CompileError


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    """Without their tables of positions, which Python can be told to leave out."""
    yield code.replace(co_linetable=b"")
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            yield from _codes_in(nested)


@functools.lru_cache(8)
def _codes_from(text: str, optimize: int) -> set[CodeType]:
    return set(_codes_in(compile(text, "", "exec", dont_inherit=True, optimize=optimize)))


def _module_text(function: Any) -> str:
    """The text that the function was compiled from, whatever its file holds by now."""
    code, name = function.__code__, function.__globals__.get("__name__")
    if (text := sources.imported_text(name)) is not None:
        return text
    text = sources.bundled_texts().get(name) or "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not any(next(_codes_in(code)) in _codes_from(text, optimize) for optimize in (0, 2)):  # 2 drops docstrings
        trouble = "has changed since it was imported" if text else "cannot be found"
        raise CompileError(f"{code.co_filename}:{code.co_firstlineno}: the source of {code.co_name} {trouble}")
    return text


def _tree_of(function: Any) -> ast.FunctionDef:
    """Only its own lines are parsed: those up to its last instruction, and any more that are indented under it."""
    code = function.__code__
    lines = _module_text(function).split("\n")[code.co_firstlineno - 1 :]
    indent = lines[0].removesuffix(lines[0].lstrip())
    last = max(line or 0 for _, _, line in code.co_lines()) - code.co_firstlineno
    known = 1 + max(last, next(index for index, line in enumerate(lines) if line.startswith(f"{indent}def ")))
    rest = itertools.takewhile(lambda line: not line or line.startswith((f"{indent} ", f"{indent})")), lines[known:])
    outer: Any = ast.parse("\n".join(["if True:" if indent else "", *lines[:known], *rest])).body[0]
    return outer.body[0] if indent else outer


class Syntax:
    def __init__(self, function: Any) -> None:
        code = self._code = function.__code__
        self.tree, self.locals = _tree_of(function), frozenset(code.co_varnames + code.co_cellvars)
        cells = dict(zip(code.co_freevars, (cell.cell_contents for cell in function.__closure__ or ()), strict=True))
        self.scopes = cells, function.__globals__

    def located(self, error: CompileError, node: Any) -> CompileError:
        line = self._code.co_firstlineno + node.lineno - 2  # the tree's first line is not the function's
        construct = next(line for line in ast.unparse(node).split("\n") if not line.startswith("@"))
        return CompileError(f"{self._code.co_filename}:{line}: in {self._code.co_name}, `{construct}`: {error}")
