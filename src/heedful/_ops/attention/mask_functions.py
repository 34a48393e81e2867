"""A block mask's function: its tables, and whether what it captures is still what the mask was made from."""

import secrets
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heedful._core.arrays import Array, Arrays, indices
from heedful._core.functions.block_mask import BlockMask
from heedful._core.functions.language import Function, text_of, without_checks
from heedful._core.functions.recorder import Recorder, Value
from heedful._frameworks import Framework, front_end
from heedful._frameworks import numpy as numpy_front
from heedful._ops.attention.functions import record, unless_raised
from heedful._ops.attention.snapshots import is_unchanged

_CHANGED = (
    "mask was made before a change to an array or a variable that its function captures; call block_mask again, or "
    "give the function values of its own, as in `lambda b, h, i, j, width=width: ...` or with a copy of the array"
)


def zero_indices(sizes: Sequence[int]) -> list[str]:
    """Those along which a mask of these sizes is the same."""
    return [name for name, size in (("sample", sizes[0]), ("head", sizes[1])) if size == 1]


def mask_function(
    arrays: Arrays, recorder: Recorder, result: Value, device: Any, sizes: Mapping[str, int] | None
) -> Function:
    own_device = device if arrays.NAME == "torch" else None
    text, floats, integers = recorder.finish(result, arrays, arrays.xp.float32, own_device, sizes)
    if arrays.NAME == "jax" and device is not None:
        floats, integers = sys.modules["jax"].device_put([floats, integers], device)
    return Function(text, arrays.stop_gradient(floats), integers)


def _differ(old: Function, new: Function) -> Array:
    if old.floats.shape != new.floats.shape or old.integers.shape != new.integers.shape:
        raise ValueError(_CHANGED)
    are_equal = (old.floats == new.floats) | ((old.floats != old.floats) & (new.floats != new.floats))
    return ~(are_equal.all() & (old.integers == new.integers).all())


def up_to_date(arrays: Framework, mask: BlockMask, blocks: Array, old: Function) -> tuple[Array, Function]:
    """The blocks and the function for a call, from the mask's own in the call's framework.

    Raises if what the function captures has changed. Where that would wait for a device, the function gets the new
    values instead, and after a change it decides in every block.
    """
    origin, is_compiling = mask._origin, arrays.is_compiling()
    if origin is None or (not is_compiling and is_unchanged(origin.mask_mod, origin.snapshot)):
        return blocks, old
    if is_compiling and origin.ticket is not None:  # the compiler may be unable to trace a function that it never ran
        torch_front: Any = arrays
        return blocks | torch_front.call_back(
            arrays.from_numpy(origin.ticket, blocks)
        ) if blocks.is_cpu else blocks, old
    try:
        recorder, result = record(
            front_end(origin.framework), "mask_mod", origin.mask_mod, origin.device, zero_indices(mask.shape)
        )
    except NameError:  # a variable has been deleted, so nothing can have edited it
        return blocks, old
    if without_checks(text_of(recorder.nodes)) != without_checks(old.text):
        raise ValueError(_CHANGED)
    if not is_compiling and repr(recorder.python_numbers()) != repr(origin.numbers):  # by text, for a NaN
        raise ValueError(_CHANGED)

    if isinstance(mask._blocks, np.ndarray):
        own = Function(mask._text, mask._floats, mask._integers)
        if _differ(own, mask_function(numpy_front, recorder, result, None, None)):
            raise ValueError(_CHANGED)
        return blocks, old
    new = mask_function(arrays, recorder, result, old.floats.device if arrays.NAME == "torch" else origin.device, None)
    changed = _differ(old, new)
    if arrays.has_values(changed):
        if changed:
            raise ValueError(_CHANGED)
        return blocks, old
    changed = unless_raised(arrays, changed, "ValueError", _CHANGED)
    all_partial = indices(arrays, blocks.shape[-1], blocks) % 2 == 0
    # With the same numbers, a check that was left out is still idle: none is left out for an array's values.
    return arrays.xp.where(changed, all_partial, blocks), new if is_compiling else new._replace(text=old.text)


def new_ticket() -> Array:
    """It is random, so that in an exported program it names no mask of another process."""
    return np.array(secrets.randbits(63), np.int64)


def watch(mask: BlockMask, ticket: int) -> None:
    """Let a compiled program on the CPU check this mask whenever it runs."""
    arrays: Any = front_end("torch")
    reference = weakref.ref(mask, lambda _: arrays.CALLBACKS.pop(ticket))

    def check() -> None:
        if (
            alive := reference()
        ) is not None and not arrays.is_compiling():  # an export also runs it, to fold constants
            up_to_date(arrays, alive, alive._blocks, Function(alive._text, alive._floats, alive._integers))

    arrays.CALLBACKS[ticket] = check
