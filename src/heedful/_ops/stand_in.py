"""Standing in for a model's own attention: which calls heedful takes, and a record of those that it left."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from heedful._core.qkv import LARGEST_HEAD
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.private import SDPA
from heedful._frameworks.torch.storage import PLAIN_TYPES
from heedful._frameworks.transformers import is_collecting_hook
from heedful._ops import sdpa

PRECISION = "_heedful_precision"  # in a module, what `accelerate` was given as `attention`
_DTYPES = torch.float32, torch.bfloat16, torch.float16
_last_refusals: "weakref.WeakKeyDictionary[nn.Module, str]" = weakref.WeakKeyDictionary()


def note_call(module: Any, refusal: str | None) -> None:
    """Remember, for the report, why this call of the module ran its own code; None if it did not."""
    if arrays.is_compiling():
        return
    if refusal is not None and isinstance(module, nn.Module):
        _last_refusals[module] = refusal
    elif _last_refusals and module in _last_refusals:
        _last_refusals.pop(module, None)


def last_refusal(module: nn.Module) -> str | None:
    return _last_refusals.get(module)


def precision_for(module: Any) -> Any:
    """Of its attention in this call. A reentrant checkpoint first runs without gradients, but must repeat that."""
    precision = getattr(module, "__dict__", {}).get(PRECISION)
    return precision if precision and not (torch.is_grad_enabled() or private.is_inside_function()) else None


def _checkpoint_state() -> Any:
    """Either kind of activation checkpoint changes this on entry."""
    if arrays.is_compiling():
        return None
    return torch.is_grad_enabled(), private.saved_tensor_hooks()


class RedirectSdpa(TorchFunctionMode):
    """Within it, heedful serves the calls of SDPA that it can take."""

    def __init__(self, caller: nn.Module) -> None:
        super().__init__()
        self._caller, self._state_on_entry = caller, _checkpoint_state()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not SDPA:
            return private.as_called(function)(*args, **kwargs)
        reason = None
        if _checkpoint_state() != self._state_on_entry:
            reason = "it called SDPA inside a checkpoint, whose repeat heedful would not see"
        elif not sdpa.can_take(*args, **kwargs):
            reason = "the CPU kernels do not take the tensors or options that it gave SDPA"
        note_call(self._caller, reason)
        if reason:
            return function(*args, **kwargs)
        return sdpa.scaled_dot_product_attention(*args, **kwargs, precision=precision_for(self._caller))


class OwnAttention(TorchFunctionMode):
    """Within it, heedful's attention is this function of q, k and v, each (batch, length, heads, size).

    As a mode, it also keeps PyTorch's layers from their inference shortcut.
    """

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend = attend

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return private.as_called(function)(*args, **kwargs or {})


def own_attention() -> Callable[..., Tensor] | None:
    if arrays.is_compiling() or not private.function_mode_count():
        return None
    return next((mode.attend for mode in private.function_modes() if isinstance(mode, OwnAttention)), None)


def observer_refusal() -> str | None:
    """Whatever records, transforms or replaces a model's operators knows PyTorch's and not ours.

    `torch.compile` is the exception: it runs what it traced in this process, where our operators exist.
    """
    if arrays.is_compiling():
        return "it was being exported" if torch.compiler.is_exporting() else None
    if arrays.is_traced() or arrays.under_forward_mode():
        return "it was being traced or transformed"
    if private.function_mode_count() and not all(
        isinstance(mode, (private.DefaultDevice, RedirectSdpa, OwnAttention)) for mode in private.function_modes()
    ):
        return "a TorchFunctionMode was watching it"
    return None if nn.functional.scaled_dot_product_attention is SDPA else "PyTorch's SDPA has been replaced"


def has_hooks_on_output(module: nn.Module) -> bool:
    """Other than Transformers' own: the caller knows whether those are collecting anything."""
    return not all(map(is_collecting_hook, private.hooks_of(module)))


def tensor_refusal(*tensors: Any) -> str | None:
    """Why these cannot be the inputs of a fused attention, or None."""
    for x in tensors:
        if type(x) not in PLAIN_TYPES or x.is_nested or x.layout is not torch.strided or x.is_meta:
            return "its inputs are not plain dense tensors"
        if x.dtype not in _DTYPES:
            return f"no fused kernel computes in {arrays.dtype_name(x)}"
        if x.numel() == 0:
            return "an input is empty"
    return None


def head_refusal(size: int) -> str | None:
    return None if 0 < size <= LARGEST_HEAD else f"its heads have size {size:,}, outside 1 to {LARGEST_HEAD:,}"


def dropout_refusal(probability: Any) -> str | None:
    is_number = isinstance(probability, (float, int)) and not isinstance(probability, bool)
    return None if is_number and 0 <= probability <= 1 else "its dropout is not a plain probability"


def is_plain_weight(weight: Tensor) -> bool:
    """It is dense memory. While compiling, only its type can be seen."""
    return type(weight) in PLAIN_TYPES if arrays.is_compiling() else arrays.holds_its_values(weight)
