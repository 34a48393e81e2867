"""The short way into a pending launch, for a layer that is called as an earlier one of its kind was.

Most layers of most calls take it, so each microsecond here counts thirty times in a step.
"""

from typing import Any

import torch
from torch import Tensor, nn

from heedful._frameworks.torch import private
from heedful._frameworks.transformers import collected_outputs
from heedful._models.recording.record import Output, Recording
from heedful._models.running.pending import Pending


def ambient(module: nn.Module) -> tuple[Any, ...]:
    """What code can ask PyTorch and Transformers about the call that it runs in."""
    autocast = private.is_any_autocast_enabled() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")
    )
    is_in_checkpoint = module.training and private.is_inside_function()
    return torch.is_grad_enabled(), autocast, is_in_checkpoint, torch.get_default_dtype(), *collected_outputs()


def key_of(module: nn.Module, is_length_first: bool, x_type: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """While a launch is pending, no tensor can have changed, so the same objects make the same call."""
    ids = map(id, (*args[1:], *kwargs.values()))
    return type(module), is_length_first, x_type, ambient(module), *kwargs, *ids


def follow(pending: Pending, recording: Recording, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """The layer's results, by the recording that served it last; or None, if it needs the long way."""
    stack, watched = pending.stack, recording.guard.watched
    if not (stack and args and args[0] is stack.last_output and len(recording.outputs) == 1):
        return None
    known = pending.calls.get(key_of(module, recording.is_length_first, stack.last_type, args, kwargs))
    if known is None or torch.is_grad_enabled() or private.dispatch_mode_count() != 1 or private.function_mode_count():
        return None
    call = known[0]
    if (bound := call.precedents.get(recording.kind)) is None or not watched.is_untouched():
        return None
    if (storages := recording.binding.storages(watched)) is None or not stack.takes(call, recording, bound):
        return None
    pending.is_allocating, call.last_scope = True, None
    if (recording.conditions and not call.meets(recording)) or (slots := call.slots_like(bound, recording)) is None:
        return None
    results = recording.results if type(recording.results) is Output else call.with_sides(recording)
    if pending.stack is None:  # something has read an earlier output
        return None
    out: Tensor = stack.add(call, recording, bound, slots, storages)[0]
    pending.expect(slots, out)
    pending.is_allocating = False
    return out if type(results) is Output else recording.with_outputs(results, [out])
