"""Adding up a trace: where one model's time and memory go."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import median

from torch import Tensor

from heedful._tools.diagnose.profile.calls import Call, around, classify, score_bytes
from heedful._tools.diagnose.profile.measurements import MEMORY_PARTS, TIME_PARTS, Calls, Side
from heedful._tools.diagnose.profile.operators import Allocation, Operator, Trace
from heedful._tools.diagnose.profile.subject import Subject

_LAUNCH_SECONDS = 1e-5  # of a CPU operator's time, what goes to dispatching it and allocating its result
_PACKED = "heedful::packed_layer"


def _stored_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(x.numel() * x.element_size() for x in {id(x): x for x in tensors}.values())


def _held_at_peak(allocations: Sequence[Allocation], gradient_addresses: set[int]) -> Counter[str]:
    changes: list[int] = []
    sizes: dict[int, int] = {}
    for allocation in allocations:  # what was allocated before the run does not count when it is freed
        changes.append(allocation.size if allocation.size > 0 else -sizes.pop(allocation.address, 0))
        if allocation.size > 0:
            sizes[allocation.address] = allocation.size
    totals = list(accumulate(changes, initial=0))
    live = {allocation.address: allocation for allocation in allocations[: totals.index(max(totals))]}
    last = {allocation.address: allocation for allocation in allocations if allocation.size > 0}
    held: Counter[str] = Counter()
    for address, allocation in live.items():
        if address in gradient_addresses and last.get(address) is allocation:
            held["gradients"] += allocation.size
        elif allocation.size > 0:
            is_attention = allocation.owner is not None and allocation.owner.part == "attention"
            held["attention" if is_attention else "activations"] += allocation.size
    return held


def _copy_seconds(operator: Operator) -> float:
    return operator.seconds if operator.part == "copies" else min(operator.copy_seconds, operator.seconds)


def _copy_bytes(operator: Operator) -> int:
    return operator.allocated if operator.part == "copies" else operator.copy_bytes


def _grouped(calls: Sequence[Call], seconds: Sequence[float]) -> tuple[Calls, ...]:
    """The steps of a generation are one group, though each has one more key."""
    groups = defaultdict(list)
    for call, spent in zip(calls, seconds, strict=True):
        is_step = call.q.shape[-2] == 1
        groups[call._replace(first=0, end=0, q=call.q._replace(strides=()), keys=call.keys * (not is_step))].append(
            (call, spent)
        )
    return tuple(
        Calls(
            call.kernel,
            call.path,
            call.q.shape,
            max(each.keys for each, _ in members),
            str(call.q.dtype).removeprefix("torch."),
            len(members),
            sum(spent for _, spent in members),
            max(score_bytes(each) for each, _ in members),
            call.cause,
        )
        for call, members in groups.items()
    )


def side(subject: Subject, traced: Trace, samples: Sequence[float]) -> Side:
    operators, seconds = traced.operators, median(samples)
    calls, backward = classify(operators, subject.train), defaultdict(list)
    for operator in operators:
        backward[operator.forward].append(operator)

    def with_backward(some: Iterable[Operator]) -> list[Operator]:
        return [each for operator in some for each in (operator, *backward[operator])]

    # Tracing slows the Python between operators far more than it does them. So the time between them is what the
    # unprofiled runs leave over, and at most what was seen; the operators share the remainder as they did when traced.
    inside = sum(operator.seconds for operator in operators) + traced.unnamed_seconds
    between = min(max(seconds - inside, 0), max(traced.seconds - inside, 0)) if inside else seconds
    scale, time = (seconds - between) / inside if inside else 0.0, dict.fromkeys(TIME_PARTS, 0.0)
    for operator in operators:
        time[operator.part] += scale * (operator.seconds - _copy_seconds(operator))
        time["copies"] += scale * _copy_seconds(operator)
    time["rest"] += between + scale * traced.unnamed_seconds
    launches = sum(min(scale * x.seconds, _LAUNCH_SECONDS) for x in operators) * (subject.device.type == "cpu")

    neighbours = [around(operators, call) for call in calls]
    copies = {x: _copy_seconds(x) for group in neighbours for x in with_backward(y for y in group if _copy_bytes(y))}
    by_name: Counter[str] = Counter()
    for operator, spent in copies.items():
        source = operator.forward or operator
        by_name[source.name.removeprefix("aten::") if source.part == "copies" else "contiguous"] += int(spent * 1e9)
    own = [with_backward(operators[call.first : call.end]) for call in calls]
    held = _held_at_peak(traced.allocations, subject.gradient_addresses)
    held["weights"] = _stored_bytes([*subject.model.parameters(), *subject.model.buffers()])
    held["inputs"] = _stored_bytes(subject.inputs.tensors)
    kernels = {x.name for x in operators if x.part == "matrix_products"} | {call.kernel for call in calls}
    return Side(
        name=type(subject.model).__name__,
        samples=tuple(samples),
        traced_seconds=traced.seconds,
        time=time,
        overhead_seconds=between + launches,
        operators=len(operators),
        kernels=tuple(sorted(kernels)),
        memory={part: held[part] for part in MEMORY_PARTS},
        layout_copy_seconds=scale * sum(copies.values()),
        layout_copy_bytes=max((sum(map(_copy_bytes, group)) for group in neighbours), default=0),
        layout_copy_names=tuple(name for name, _ in by_name.most_common(3)),
        calls=_grouped(calls, [scale * sum(x.seconds - _copy_seconds(x) for x in group) for group in own]),
        skips_padding=any(x.context == _PACKED or x.name == "aten::_nested_tensor_from_mask" for x in operators),
    )
