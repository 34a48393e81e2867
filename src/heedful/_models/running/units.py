"""A module that may run fused: finding the recording that serves a call, and running it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from heedful._frameworks.torch import arrays, private
from heedful._frameworks.transformers import collected_outputs
from heedful._gpu import devices
from heedful._models.patches import memory_of, original_class
from heedful._models.recording.arguments import Arguments, parameters_of, token_for
from heedful._models.recording.lengths import THREAD, is_recording
from heedful._models.recording.record import Recording, record
from heedful._models.recording.sides import Misfit, leaves
from heedful._models.recording.walk import VALUES
from heedful._models.recording.watch import followed
from heedful._models.running import packed
from heedful._models.running.binding import Binding
from heedful._models.running.calls import Call
from heedful._models.running.following import ambient, follow, key_of
from heedful._models.running.pending import LOOP, Pending, Uncomputed, compute, launch_pending
from heedful._models.running.stack import Stack
from heedful._models.weights.copies import may_use_copies
from heedful._ops import stand_in

_CACHES = {"cache", "past_key_values", "past_key_value", "layer_past"}
_KEPT_FOR_A_SIGNATURE, _SIGNATURES_KEPT = 4, 32
_FREE_RECORDINGS, _CALLS_TO_EARN_ONE = 32, 64
_NEEDS_GRADIENTS = "it was training, or gradients were enabled"


class OwnCode(Exception):
    """The module's own code must serve this call. The message says why."""


class Unit:
    """What heedful has learnt of one module."""

    def __init__(self) -> None:
        self.recordings: dict[object, list[Recording]] = {}  # by signature, the one that served last first
        self.is_length_first = False
        self.outcome: Recording | str | None = None  # of its last call, for the report
        self.has_fused = False
        self.refusals: dict[Any, Recording] = {}  # until it has, by their calls' outlines
        self.debt, self.rest = 0.0, 0  # recordings made lately, and calls to pass up because they were too many
        self.step: tuple[Any, Call] | None = None  # a tail's last call, after what it depends on

    def is_resting(self) -> bool:
        self.rest, was_resting = max(self.rest - 1, 0), self.rest > 0
        return was_resting

    def known(self, module: nn.Module, call: Call) -> Recording | None:
        recordings = self.recordings.get(call.arguments.signature, ())
        for index, recording in enumerate(recordings):
            if (not recording.conditions or call.meets(recording)) and recording.guard.holds(module):
                if index:
                    self.recordings[call.arguments.signature] = [
                        recording,
                        *(x for x in recordings if x is not recording),
                    ]
                self.debt -= (self.debt > 0) / _CALLS_TO_EARN_ONE
                return recording
        return None

    def new(self, module: nn.Module, function: Callable[..., Any], call: Call) -> Recording | None:
        """None if the tokens lie along the input's other axis."""
        self.debt += 1
        if self.debt > _FREE_RECORDINGS:  # something about it changes in every call
            self.rest = 1 << min(int(self.debt) - _FREE_RECORDINGS + 6, 16)
        recording = record(function, module, call.arguments, may_use_copies(module))
        if recording is not None:
            earlier = self.recordings.pop(call.arguments.signature, [])
            kept = list(self.recordings.items())[1 - _SIGNATURES_KEPT :]
            self.recordings = dict(kept) | {call.arguments.signature: [recording, *earlier][:_KEPT_FOR_A_SIGNATURE]}
        return recording


def unit_of(module: nn.Module) -> Unit:
    memory = memory_of(module)
    return memory.get("unit") or memory.setdefault("unit", Unit())


def _outline(args: Any, kwargs: Any) -> tuple[Any, ...]:
    """Far quicker to make than a signature. It can mistake one call for another, and a refusal is always safe."""
    traits = [
        x.dtype if type(x) is Tensor else x if isinstance(x, VALUES) else type(x) for x in (*args, *kwargs.values())
    ]
    is_step = bool(args) and type(args[0]) is Tensor and args[0].shape[1:2] == (1,)
    return is_step, *traits, *kwargs, torch.is_grad_enabled(), private.is_any_autocast_enabled(), *collected_outputs()


def _is_plainly_refused(unit: Unit, module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Quickly: it trains with no padding to skip, or was refused before and has not changed."""
    if private.is_jit_tracing():
        return False
    trains = torch.is_grad_enabled() and args and type(x := args[0]) is Tensor and x.requires_grad and x.is_cpu
    if trains and not packed.may_skip(module, args, kwargs):
        unit.outcome = _NEEDS_GRADIENTS
        return True
    recording = unit.refusals.get(_outline(args, kwargs)) if unit.refusals else None
    if recording is None or not recording.guard.watched.is_untouched():
        return False
    unit.outcome = recording.refusal
    return True


def new_call(unit: Unit, module: nn.Module, args: Any, kwargs: Any, keeps: bool | None) -> Call:
    x: Any = args[0] if args else next(iter(kwargs.values()), None)
    if type(x) is not Uncomputed:
        if reason := stand_in.tensor_refusal(x):
            raise OwnCode(reason)
        if x.ndim < 3 or not arrays.holds_its_values(x):
            raise OwnCode("its first argument is not a dense batch of sequences")
        if devices.is_capturing(x.device):
            raise OwnCode("a CUDA graph was being captured")
    if reason := stand_in.observer_refusal() or (stand_in.own_attention() and "its layer ran on packed tokens"):
        raise OwnCode(reason)
    if not private.CAN_RECORD:
        raise OwnCode(f"PyTorch {torch.__version__} lacks {', '.join(private.MISSING)}")
    for other in leaves((args, kwargs))[1:]:
        if type(other) is Uncomputed:
            compute(other)
    names = parameters_of(original_class(module).forward)  # type: ignore[attr-defined]
    arguments = Arguments(names, args, kwargs, unit.is_length_first, ambient(module))
    return Call(arguments, arguments.has_cache or not _CACHES.isdisjoint(names), keeps)


def _call_for(unit: Unit, module: nn.Module, args: Any, kwargs: Any, keeps: bool | None) -> Call:
    pending, known = LOOP.pending, None
    is_watched = private.dispatch_mode_count() or private.function_mode_count()
    if pending is not None and args and args[0] is pending.stack.last_output and not is_watched:
        known = pending.calls.get(key_of(module, unit.is_length_first, pending.stack.last_type, args, kwargs))
    if known is None:
        return new_call(unit, module, args, kwargs, keeps)
    known[0].last_scope = None
    return known[0]


def _on_kernels(call: Call, recording: Recording, module: nn.Module, x: Tensor, storages: Any, may_wait: bool) -> Any:
    pending = LOOP.pending
    is_continued = pending is not None and pending.stack and x is pending.stack.last_output
    if not is_continued:
        launch_pending()
        if type(x) is Uncomputed:
            compute(x)
    prefixes = pending.stack.prefixes if pending and is_continued else call.prefixes_in(x, recording, module)
    bound, slots = call.bound(recording, module, prefixes)
    results = call.with_sides(recording)
    if pending is None or not (is_continued and pending.stack and pending.stack.takes(call, recording, bound)):
        launch_pending()
        if type(x) is Uncomputed:
            compute(x)
        pending = Pending(Stack(call, x, recording, bound))
    outputs = pending.stack.add(call, recording, bound, slots, storages)
    LOOP.pending = pending
    if may_wait and len(outputs) == 1:
        pending.expect(slots, outputs[0])
    else:
        launch_pending()
    return recording.with_outputs(results, outputs)


def _with_pauses(call: Call, recording: Recording, module: nn.Module, x: Tensor, storages: Any) -> Any:
    """It runs alone and at once, so that its own code can still take over. Until then, no cache has advanced."""
    launch_pending()
    if type(x) is Uncomputed:
        compute(x)
    (bound, slots), results = call.bound(recording, module, None), call.with_sides(recording)
    stack = Stack(call, x, recording, bound)
    outputs = stack.add(call, recording, bound, slots, storages)
    try:
        stack.launch(recording.pauses, call.scope(recording))
    except Misfit:
        recording.refusal = recording.left_to_pytorch
        raise OwnCode(recording.refusal) from None
    return recording.with_outputs(results, outputs)


def storages_of(recording: Recording, call: Call) -> list[Any]:
    """Those of its weights, which are bound anew if any has moved."""
    if (storages := recording.binding and recording.binding.storages(recording.guard.watched)) is None:
        recording.binding = Binding(recording, arrays.DTYPE_NAMES[call.arguments.types[0].dtype])
        if (storages := recording.binding.storages(recording.guard.watched)) is None:
            raise OwnCode("another thread was changing its weights")
    return storages


def _run(
    unit: Unit, module: nn.Module, function: Any, args: Any, kwargs: Any, keeps: bool | None, may_wait: bool
) -> Any:
    if private.is_jit_tracing():  # it would record even the questions that are asked of a tensor
        raise OwnCode("it was being traced")
    if unit.is_resting():
        raise OwnCode("it changes too often to be worth recording")
    x: Any = args[0] if args else next(iter(kwargs.values()), None)
    is_for_kernels = type(x) is Uncomputed or (type(x) is Tensor and x.is_cpu)
    if is_for_kernels and torch.is_grad_enabled():
        is_for_kernels = not (x.requires_grad or any(weight.requires_grad for weight in module.parameters()))
    if not (is_for_kernels or packed.may_skip(module, args, kwargs)):
        raise OwnCode(_NEEDS_GRADIENTS if getattr(x, "is_cpu", False) else "its input is not a tensor on the CPU")
    call = _call_for(unit, module, args, kwargs, keeps)
    if (recording := unit.known(module, call) or unit.new(module, function, call)) is None:
        unit.is_length_first ^= True
        call = new_call(unit, module, args, kwargs, keeps)
        if (recording := unit.known(module, call) or unit.new(module, function, call)) is None:
            raise OwnCode("it attends along both of its input's first axes")
    if recording.refusal:
        if not unit.has_fused:
            unit.refusals = dict(list(unit.refusals.items())[1 - _SIGNATURES_KEPT :]) | {
                _outline(args, kwargs): recording
            }
        raise OwnCode(recording.refusal)
    unit.has_fused, unit.refusals = True, {}
    if is_for_kernels and torch.is_grad_enabled():
        is_for_kernels = not any(weight.requires_grad for weight in recording.guard.weights)
    if recording.draws or not is_for_kernels:
        launch_pending()
        found, unit.outcome = packed.run(call, x, recording, module, function), packed.SKIPS
        return found
    if recording.left_to_pytorch:
        found, unit.outcome = _with_pauses(call, recording, module, x, storages_of(recording, call)), recording
        return found
    found, unit.outcome = _on_kernels(call, recording, module, x, storages_of(recording, call), may_wait), recording
    if LOOP.pending is not None and args and not call.arguments.has_mutable_parts:
        x_type = token_for(*call.arguments.types[0])
        LOOP.pending.calls[key_of(module, unit.is_length_first, x_type, args, kwargs)] = call, (args[1:], kwargs)
    return found


def run_fused(
    module: nn.Module,
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    keeps: bool | None = None,
    unit: Unit | None = None,
) -> Any:
    """`function(module, *args, **kwargs)`, or else it raises OwnCode."""
    unit, may_wait, LOOP.member = unit or unit_of(module), LOOP.member is module, None
    try:
        if (pending := LOOP.pending) is not None:
            last = unit.outcome if may_wait else None
            if type(last) is Recording and (found := follow(pending, last, module, args, kwargs)) is not None:
                return found
            pending.step_aside()
            LOOP.pending = pending.stack and pending
        found = _run(unit, module, function, args, kwargs, keeps, may_wait)
    except (OwnCode, Misfit) as reason:
        unit.outcome = str(reason)
        launch_pending()
        raise OwnCode(unit.outcome) from None
    except BaseException:
        launch_pending()
        raise
    if LOOP.pending is not None:
        private.push_dispatch_mode(LOOP.pending)
    return found


def fused(base: Any) -> dict[str, Any]:
    """The patch of any module that may be a layer, or a part of one."""

    def own_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (
            followed(base.forward, module, *args, **kwargs) if is_recording() else base.forward(module, *args, **kwargs)
        )

    @functools.wraps(base.forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and THREAD.recorder is None:
            unit = unit_of(module)
            if (unit.refusals or torch.is_grad_enabled()) and _is_plainly_refused(unit, module, args, kwargs):
                launch_pending()
                return base.forward(module, *args, **kwargs)
            try:
                return run_fused(module, own_forward, args, kwargs, None, unit)
            except OwnCode:
                pass
        return own_forward(module, *args, **kwargs)

    return {"forward": forward}
