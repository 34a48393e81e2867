"""An operation, as the front ends know it. They derive its operators, derivatives and batching from this."""

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from heedful._core.arrays import Array, Arrays
from heedful._core.signature import Signature, Takes

Wanted = tuple[str, ...]  # names: of the outputs that are formed on request, or of the inputs that need a gradient
OPERATIONS: dict[str, "Operation"] = {}  # each enters itself


_imported = functools.cache(importlib.import_module)


class Path(NamedTuple):
    """One backend's implementation.

    For "cpu", the module has `PLANS`. For the others it is imported on first use, and has two functions, which return
    arrays by name: `forward(call, wanted)` the outputs, and `backward(call, saved, wanted)` the inputs' gradients.
    `saved` has the saved outputs and the outputs' gradients. The caller sums each gradient to its input's shape, and
    casts it. For "xla" there is also `formula(arrays, call)`: the reference, in a form that JAX compiles quickly.

    With `has_tangents`, `tangents(call, saved)` gives the outputs' tangents, where `saved` also has the inputs'. With
    `has_hessian`, `backward` may be given all of those tangents too, and then gives the tangents of the gradients.
    """

    module: str
    takes: Takes
    size_refusal: Callable[[Any], str | None] = lambda call: None
    has_tangents: bool = False
    has_hessian: bool = False

    def load(self) -> Any:
        return _imported(self.module)


class Native(NamedTuple):
    """A framework's own fused kernel."""

    refusal: Callable[[Any, Wanted], str | None]
    run: Callable[[Any, Wanted, bool], tuple[Array, ...]]  # the first outputs. The flag allows a FallbackWarning
    is_faster: Callable[[Any], bool] = lambda call: False  # than heedful's kernels, for a call that both can serve
    may_be_faster: Callable[[Any], bool] = lambda call: False  # for this call with some strides, or number of keys


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    signature: Signature
    reference: Callable[[Arrays, Any], Any]  # the formula, in any framework
    quadratic_reference: bool
    paths: Mapping[str, Path]  # by backend
    native: Callable[[Arrays], Native | None] = lambda arrays: None
    with_draws: Callable[[Any, Any], Any] = lambda framework, call: call  # adds the random numbers that it lacks
    # Saved programs call the operator with the fields up to this one. Later ones get defaults in its schema.
    last_released_field: str | None = None

    def __post_init__(self) -> None:
        OPERATIONS[self.name] = self
