"""One run under PyTorch's profiler, as a flat list of operators and the memory that each took.

Dispatch modes and hooks would turn off the very fast paths that are being measured; the profiler does not.
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity

from heedful._frameworks.torch.private import EventType

BACKWARD = "autograd::engine::evaluate_function: "
_OPENED = (
    "aten::_transformer_encoder_layer_fwd",
    "aten::_native_multi_head_attention",
    "heedful::layer",
    "heedful::packed_layer",
)
_COPYING = "aten::clone", "aten::contiguous"


class TensorFacts(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(eq=False)
class Operator:
    """An outermost one. A layer that PyTorch fuses counts as its parts."""

    name: str
    inputs: list[Any]  # TensorFacts, scalars and None
    seconds: float
    context: str  # the name of what it was called from, if the profiler knows
    forward: "Operator | None"  # in the backward pass, the one that it differentiates
    is_backward: bool
    inner: set[str] = field(default_factory=set)  # the names of all that it called
    copy_seconds: float = 0.0  # of those, the ones that only lay an input out anew
    copy_bytes: int = 0
    allocated: int = 0
    part: str = "rest"

    @property
    def tensors(self) -> list[TensorFacts]:
        return [given for given in self.inputs if isinstance(given, TensorFacts)]


class Allocation(NamedTuple):
    nanoseconds: int
    address: int
    size: int  # negative when it is freed
    owner: Operator | None


class Trace(NamedTuple):
    seconds: float
    operators: list[Operator]
    allocations: list[Allocation]
    unnamed_seconds: float  # inside fused layers and compiled regions, but in no operator


def _facts(given: Any) -> Any:
    if hasattr(given, "sizes"):
        return TensorFacts(tuple(given.sizes), tuple(given.strides), given.dtype)
    return given if isinstance(given, bool | int | float) else None


class _Reader:
    def __init__(self, device: torch.device, device_seconds: dict[int, float] | None) -> None:
        self.device, self.device_seconds = device, device_seconds
        self.operators: list[Operator] = []
        self.allocations: list[Allocation] = []
        self.by_sequence: dict[int, Operator] = {}  # autograd numbers its nodes; the last to see a number made it

    def seconds(self, node: Any) -> float:
        if node.tag != EventType.TorchOp:
            return 0.0
        if self.device_seconds is None:
            return node.duration_time_ns / 1e9
        return self.device_seconds.get(node.correlation_id, 0.0)

    def _allocation(self, node: Any, owner: Operator | None) -> int:
        fields = node.extra_fields
        if fields.device.type != self.device.type:
            return 0
        self.allocations.append(Allocation(node.start_time_ns, fields.ptr, fields.alloc_size, owner))
        return max(fields.alloc_size, 0)

    def _inside(self, node: Any, operator: Operator, copying: bool) -> None:
        if node.tag == EventType.Allocation:
            size = self._allocation(node, operator)
            operator.allocated += size
            operator.copy_bytes += size * copying
        elif node.tag == EventType.TorchOp:
            operator.inner.add(node.name)
            if not operator.is_backward:
                self.by_sequence[node.extra_fields.sequence_number] = operator
            if node.name in _COPYING and not copying:
                operator.copy_seconds, copying = operator.copy_seconds + self.seconds(node), True
            for child in node.children:
                self._inside(child, operator, copying)

    def read(self, node: Any, context: str = "", forward: Operator | None = None, is_backward: bool = False) -> None:
        if node.tag == EventType.Allocation:
            self._allocation(node, forward)
        elif (
            node.tag == EventType.TorchOp and node.name.startswith(("aten::", "heedful::")) and node.name not in _OPENED
        ):
            inputs = [_facts(given) for given in node.extra_fields.inputs]
            self.operators.append(Operator(node.name, inputs, self.seconds(node), context, forward, is_backward))
            self._inside(node, self.operators[-1], False)
        else:
            if node.name.startswith(BACKWARD):
                number = node.extra_fields.sequence_number
                forward, is_backward = self.by_sequence.get(number) if number >= 0 else None, True
            for child in node.children:
                self.read(child, node.name, forward, is_backward)


def trace(run: Callable[[], None], device: torch.device) -> Trace:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it writes two lines to stderr each time
    on_cpu = device.type == "cpu"
    activities = [ProfilerActivity.CPU] if on_cpu else torch.profiler.supported_activities()
    with torch.profiler.profile(activities=activities, record_shapes=True, profile_memory=True) as profiler:
        start = time.perf_counter()
        run()
        seconds = time.perf_counter() - start
    on_device = None
    if not on_cpu:
        host_events = (event for event in profiler.events() if event.device_type.name == "CPU")
        on_device = {event.id: event.device_time_total / 1e6 for event in host_events if event.device_time_total}
    reader, results = _Reader(device, on_device), profiler.profiler.kineto_results
    roots = sorted(results.experimental_event_tree(), key=lambda node: node.start_time_ns)
    for root in roots:
        reader.read(root)
    unnamed = sum(map(reader.seconds, roots)) - sum(operator.seconds for operator in reader.operators)
    allocations = sorted(reader.allocations, key=lambda allocation: allocation.nanoseconds)
    return Trace(seconds, reader.operators, allocations, max(unnamed, 0.0))
