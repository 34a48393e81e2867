"""A decoder's *tail*, its final norm and its output head, which in a step of `generate` join the layers' launch."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from heedful._frameworks.torch import private
from heedful._models.recording.lengths import is_recording
from heedful._models.recording.record import Output
from heedful._models.recording.sides import Misfit
from heedful._models.recording.watch import followed
from heedful._models.running.following import ambient
from heedful._models.running.pending import LOOP, Pending, Uncomputed, launch_pending
from heedful._models.running.units import OwnCode, new_call, storages_of, unit_of


def _joined(pending: Pending, module: nn.Module, function: Callable[..., Any], x: Tensor) -> Tensor | None:
    """Its output, which is still to be computed; or None."""
    unit, stack = unit_of(module), pending.stack
    if unit.is_resting() or private.dispatch_mode_count() or private.function_mode_count():
        return None
    key = stack.last_type, stack.packing.batch, ambient(module)
    if unit.step is None or unit.step[0] != key:  # with no other arguments, one step's call is as good as the next's
        unit.step = key, new_call(unit, module, (x,), {}, None)
    call = unit.step[1]
    recording = unit.known(module, call) or unit.new(module, function, call)
    if recording is None or recording.kind is None or type(recording.results) is not Output:
        return None
    if recording.product not in (None, stack.product) or recording.attentions or recording.draws:
        return None
    storages = storages_of(recording, call)
    return stack.add(call, recording, *call.bound(recording, module, None), storages)[0]


def tail(base: Any) -> dict[str, Any]:
    is_head = issubclass(base, nn.Linear)

    def own_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return followed(base.forward, module, *args, **kwargs)

    @functools.wraps(base.forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_recording():
            return own_forward(module, *args, **kwargs)
        if len(args) != 1 or kwargs or type(args[0]) is not Uncomputed:
            return base.forward(module, *args, **kwargs)
        pending, out = LOOP.pending, None
        try:
            if pending and pending.has_left_loop and pending.stack and args[0] is pending.stack.last_output:
                out = _joined(pending, module, own_forward, args[0])
        except (OwnCode, Misfit):
            pass
        finally:
            if out is None or is_head:
                launch_pending()
        if pending is None or out is None:
            return base.forward(module, *args)
        return out if is_head else pending.expect([], out)

    return {"forward": forward}
