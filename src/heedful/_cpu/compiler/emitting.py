"""For code that writes its own IR: loops, and calls of helpers and primitives."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from heedful._cpu.compiler.builder import Builder
from heedful._cpu.compiler.ir import I64
from heedful._cpu.compiler.types import OVERLOADS


def emit_call(b: Builder, function: Callable[..., Any], *arguments: Any) -> Any:
    """The arguments are LLVM values of exactly its parameters' types."""
    (overload,) = OVERLOADS[function]
    return overload.emit(b, *arguments)


@contextlib.contextmanager
def emit_range(b: Builder, stop: Any, step: int = 1) -> Iterator[Any]:
    """What is written inside it runs `for index in range(0, stop, step)`. It gives the index."""
    before, (head, body, after) = b.block, (b.append_basic_block() for _ in range(3))
    b.branch(head)
    b.position_at_end(head)
    index = b.phi(I64)
    index.add_incoming(I64(0), before)
    b.cbranch(b.icmp_signed("<", index, stop), body, after)
    b.position_at_end(body)
    yield index
    index.add_incoming(b.add_in_range(index, I64(step)), b.block)
    b.branch(head)
    b.position_at_end(after)
