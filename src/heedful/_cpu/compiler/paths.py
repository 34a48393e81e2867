"""Where paths through a function meet. Variables are LLVM values, never stack slots, so the IR starts out small."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from heedful._cpu.compiler.builder import Block, Builder
from heedful._cpu.compiler.types import (
    CompileError,
    Value,
    assembled,
    common_kind,
    converted,
    converts,
    leaves,
    name_of,
)

Variables = dict[str, Value | str]  # a text says why that variable cannot be read here


class Path(NamedTuple):
    """A block that has not ended yet, and the variables there."""

    block: Block
    variables: Variables


def _feed(b: Builder, phi: Value, block: Block, value: Value) -> None:
    b.position_at_end(block)
    arriving = leaves(phi.kind, converted(b, value, phi.kind))
    for node, leaf in zip(leaves(phi.kind, phi.llvm), arriving, strict=True):
        node.add_incoming(leaf, block)


def _merged(b: Builder, meeting: Block, paths: Sequence[Path], name: str) -> Value | str:
    found = [path.variables.get(name, "it is not assigned on every path to here") for path in paths]
    values = [each for each in found if isinstance(each, Value)]
    if len(values) < len(found):
        return next(each for each in found if isinstance(each, str))
    if all(value is values[0] for value in values):
        return values[0]
    try:
        kind = functools.reduce(common_kind, [value.kind for value in values])
    except CompileError as error:
        return str(error)
    b.position_at_end(meeting)
    phi = Value(kind, assembled(kind, b.phi))
    for path, value in zip(paths, values, strict=True):
        _feed(b, phi, path.block, value)
    return phi


def join(b: Builder, paths: Sequence[Path]) -> Variables:
    """Go on where these meet, and return the variables there."""
    if len(paths) == 1:
        b.position_at_end(paths[0].block)
        return dict(paths[0].variables)
    meeting, names = b.append_basic_block(), dict.fromkeys(name for path in paths for name in path.variables)
    variables = {name: _merged(b, meeting, paths, name) for name in names}
    for path in paths:
        b.position_at_end(path.block)
        b.branch(meeting)
    b.position_at_end(meeting)
    return variables


class Loop:
    """Making one enters its head, where each variable that it `assigns` comes from before it or from the last round."""

    def __init__(self, b: Builder, before: Variables, assigns: Iterable[str]) -> None:
        self.exits: list[Path] = []
        self.repeats: list[Path] = []
        self._carried: dict[str, Value] = {}
        entrance, self._head = b.block, b.append_basic_block()
        for name in assigns:
            if isinstance(first := before.get(name), Value):
                b.position_at_end(self._head)
                self._carried[name] = Value(first.kind, assembled(first.kind, b.phi))
                _feed(b, self._carried[name], entrance, first)
        b.position_at_end(entrance)
        b.branch(self._head)
        b.position_at_end(self._head)
        self.variables: Variables = before | self._carried

    def repeat(self, b: Builder, variables: Variables) -> None:
        """Go back to the head."""
        block = b.block
        for name, phi in self._carried.items():
            value = variables[name]
            if isinstance(value, str):
                raise CompileError(f"`{name}` cannot go round the loop: {value}")
            if not converts(value.kind, phi.kind):
                raise CompileError(f"`{name}` is {name_of(phi.kind)} before the loop, but {name_of(value.kind)} in it")
            _feed(b, phi, block, value)
        b.branch(self._head)
