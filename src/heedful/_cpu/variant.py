"""What a kernel is compiled for, beside the processor. Each variant has its own machine code and cache entry."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple


class Variant(NamedTuple):
    product: str = "float32"  # the type in which its matrix products multiply

    def symbol(self, name: str) -> str:
        return "_".join([name, *(value for value, default in zip(self, PLAIN, strict=True) if value != default)])


PLAIN = Variant()
_compiling = ContextVar("variant", default=PLAIN)


def current_variant() -> Variant:
    """For a primitive, while it emits its code."""
    return _compiling.get()


@contextlib.contextmanager
def compiling(variant: Variant) -> Iterator[None]:
    token = _compiling.set(variant)
    try:
        yield
    finally:
        _compiling.reset(token)
