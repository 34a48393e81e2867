"""Tensors as the specification sees them, and what PyTorch is doing to them right now."""

import contextlib
import json
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from torch import Tensor

from heedful._frameworks.torch import draws, private  # noqa: F401  # the first defines an operator
from heedful._frameworks.torch.device_copies import copied, copied_once
from heedful._frameworks.torch.storage import check_has_values
from heedful._frameworks.torch.storage import holds_its_values as holds_its_values
from heedful._frameworks.torch.values import checked_when_run as checked_when_run

NAME = "torch"
KIND = "a PyTorch tensor"
xp: Any = array_api_compat.torch
DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if type(dtype) is torch.dtype}


def is_array(value: object) -> bool:
    return isinstance(value, Tensor)


def is_integer(value: object) -> bool:
    return isinstance(value, (int, numbers.Integral, torch.SymInt)) and not isinstance(value, bool)


def dtype_name(array: Tensor) -> str:
    return DTYPE_NAMES[array.dtype]


def device_of(array: Tensor) -> Any:
    return array.device


def has_int64() -> bool:
    return True


def adopt(name: str, array: Tensor) -> Tensor:
    check_has_values(name, array)
    return array


def device_type(array: Tensor) -> str:
    return "cpu" if array.is_cpu else array.device.type


def is_autocasting(like: Tensor) -> bool:
    kind = device_type(like)
    return (kind == "cpu" or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind)


def from_numpy(array: Any, like: Tensor) -> Tensor:
    is_shared = not (is_compiling() or like.is_cpu or type(like) in private.TRACING_TENSORS)
    return (copied_once if is_shared else copied)(array, like.device)


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if is_autocasting(q):
        dtype = torch.get_autocast_dtype(device_type(q))
        q, k, v = (x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v))
    return q, k, v


def exact_arithmetic(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device_type(like), enabled=False) if is_autocasting(like) else contextlib.nullcontext()


def is_compiling() -> bool:
    return torch.compiler.is_compiling()


def under_transform() -> bool:
    """Inside torch.func's vmap, grad or the like."""
    return private.are_transforms_active()


def under_functionalize() -> bool:
    """torch.func.functionalize takes operators, but no autograd.Function."""
    return not is_compiling() and private.FUNCTIONALIZE in private.active_transforms()


def under_functionalize_and_grad() -> bool:
    """Then no kernel can run, since torch.func.grad takes only an autograd.Function."""
    return under_functionalize() and private.GRAD in private.active_transforms()


def under_forward_mode() -> bool:
    return private.has_dual_level()


def has_tangents(tensors: Iterable[Tensor]) -> bool:
    """Whether any of them may. A transform's wrapper may hide one, as may a compiler."""
    if not private.has_dual_level():
        return False
    if is_compiling():
        return True
    return any(private.is_wrapper(x) or private.has_tangent(x) for x in tensors)


def is_jit_tracing() -> bool:
    return not is_compiling() and private.is_jit_tracing()


def _is_intercepted() -> bool:
    return bool(private.dispatch_mode_count()) or private.is_jit_tracing()


def is_traced() -> bool:
    """Something is tracing or transforming operators."""
    return is_compiling() or _is_intercepted() or under_transform()


def is_plain_eager() -> bool:
    """Nothing is tracing, transforming or watching operators."""
    return not (
        torch.compiler.is_compiling()
        or private.dispatch_mode_count()
        or private.is_jit_tracing()
        or private.are_transforms_active()
        or private.is_profiling()
    )


def labelled(name: str, facts: Callable[[], Any] | None = None) -> contextlib.AbstractContextManager[Any]:
    if is_compiling() or not private.is_profiling():
        return contextlib.nullcontext()
    return torch.profiler.record_function(f"heedful::{name} {json.dumps(facts())}" if facts else f"heedful::{name}")


def has_values(array: Tensor) -> bool:
    if is_compiling() or type(array) is not Tensor or not array.is_cpu:
        return False
    while private.is_grad_wrapper(array):
        array = private.unwrapped(array)
    return not (private.is_wrapper(array) or _is_intercepted())


def to_numpy(array: Tensor) -> Any:
    if under_transform():  # which hides the storage
        return np.array(array.tolist()).reshape(array.shape)
    return array.numpy(force=array.requires_grad or array.is_neg())


def with_fixed_lengths(array: Tensor, axes: Sequence[int]) -> tuple[Tensor, tuple[int, ...]]:
    lengths = [array.shape[axis] for axis in axes]
    if is_jit_tracing():
        lengths = list(map(int, lengths))
        for axis, length in zip(axes, lengths, strict=True):
            (array,) = array.split_with_sizes([length], axis)  # which raises for any other length
    return array, tuple(lengths)


def requires_gradient(array: Tensor) -> bool:
    return array.requires_grad and torch.is_grad_enabled()


def refuse_gradient(array: Tensor, message: str) -> Tensor:
    if requires_gradient(array):
        raise ValueError(message)
    return array


def stop_gradient(array: Tensor) -> Tensor:
    return array.detach()


def random_integer(like: Tensor, end: int) -> Tensor:
    """An int64 scalar below `end`, from PyTorch's generator for the device of `like`."""
    if not torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return torch.randint(end, (), dtype=torch.int64, device=like.device)
    if private.are_transforms_active():
        from heedful._frameworks.torch.traced_draws import draw_in_transform

        return draw_in_transform(like, end)
    return torch.ops.heedful.random_integer(like, end)


def random_seed(like: Tensor) -> Tensor:
    return random_integer(like, 2**32)


def contiguous(array: Tensor) -> Tensor:
    return array.contiguous()


def from_numbers(numbers: list[Any], dtype: Any, device: Any) -> Tensor:
    if device.type == "cpu" or is_compiling():
        return torch.tensor(numbers, dtype=dtype, device=device)
    # A copy from the host would wait for the device, and abort the capture of a graph. Filling does neither.
    if dtype.is_floating_point:  # `full` refuses a number that rounds to infinity
        numbers = torch.tensor(numbers, dtype=dtype, device="cpu").tolist()
    filled = {repr(number): number for number in numbers}  # by text, which tells 0.0 from -0.0
    filled = {text: torch.full((), number, dtype=dtype, device=device) for text, number in filled.items()}
    return torch.stack([filled[repr(number)] for number in numbers])


def erf(array: Tensor) -> Tensor:
    return array.erf()


def erfc(array: Tensor) -> Tensor:
    return array.erfc()


def stack_over(function: Callable[[Any], Tensor], count: int) -> Tensor:
    return torch.stack([function(index) for index in range(count)])
