"""Before a Triton variant serves its first call, its tilings are timed, and it is checked against the reference.

Both use a random sample that has the call's options, which the path's module makes: `checked_sample(call, infers)`,
and if it has several tilings, `timed_sample(call)`. A call `infers` if it saves nothing for a backward pass.
"""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from heedful._core.fallback import CompileFailure
from heedful._core.operation import Operation, Wanted
from heedful._core.signature import own_name
from heedful._frameworks.torch import arrays, formulas, gpu_verdicts, tuning
from heedful._frameworks.torch.formulas import Named
from heedful._gpu import devices, trust
from heedful._gpu.samples import random_tensor

T = TypeVar("T")
_AGREES = "agrees"
# Of the error's norm, as a share of the result's. It is to catch a wrong kernel; the test suite holds the accuracy.
_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.01, torch.bfloat16: 0.05}
_LEAST_SIZE = 0.01  # of a result's elements, for one that cancels to nothing


def in_fresh_thread(device: torch.device, work: Callable[[], T]) -> T:
    """There, autograd works even if the caller is an operator, a backward pass or inference mode."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run() -> T:
        with torch.autograd.set_multithreading_enabled(False):  # autograd's own thread may be the one that waits
            if stream is None:
                return work()
            with torch.cuda.stream(stream):
                return work()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def error_share(found: Tensor, expected: Tensor) -> float:
    """Infinities must match."""
    error = torch.where(found == expected, 0.0, found - expected).norm()
    return float(error / (expected.nan_to_num(neginf=0.0).norm() + _LEAST_SIZE * max(expected.numel(), 1) ** 0.5))


class _Request(NamedTuple):
    """What is asked of a call."""

    wanted: Wanted
    upstream: tuple[str, ...] = ()  # the outputs' gradients that a backward pass is given


class CheckedPath:
    """An operation's Triton path. A variant that disagrees with the reference raises CompileFailure."""

    def __init__(self, operation: Operation) -> None:
        self._operation, self._signature, self._plan = operation, operation.signature, operation.paths["triton"].load()

    def forward(self, call: Any, wanted: Wanted) -> dict[str, Any]:
        try:
            return self._plan.forward(call, wanted)
        except trust.FirstUse:
            pass
        return self._first_use(call, _Request(wanted), lambda: self._plan.forward(call, wanted))

    def backward(self, call: Any, saved: Mapping[str, Tensor], wanted: Wanted) -> dict[str, Any]:
        try:
            return self._plan.backward(call, saved, wanted)
        except trust.FirstUse:
            pass
        request = _Request(wanted, tuple(name for name in self._signature.upstream if name in saved))
        return self._first_use(call, request, lambda: self._plan.backward(call, saved, wanted))

    def _first_use(self, call: Any, request: _Request, run: Callable[[], T]) -> T:
        device = call[0].device
        if devices.can_wait_for(device):
            in_fresh_thread(device, functools.partial(self._examine, call, request))
        with trust.trial() as launched:
            results = run()
        if not devices.is_capturing(device):  # or else it is examined when it next runs outside a graph
            trust.trusted |= launched
        return results

    def _examine(self, call: Any, request: _Request) -> None:
        device, signature = call[0].device, self._signature
        infers = not request.upstream and not set(signature.for_backward) & set(request.wanted)
        sample = self._plan.checked_sample(call, infers)
        types = [(name, x.dtype, tuple(x.shape)) for name, x in signature.arrays(sample).items()]
        settings = devices.precision(devices.describe(device), call[0].dtype), tuning.is_enabled()
        question = self._operation.name, request, types, signature.scalar_values(sample), settings
        verdict = gpu_verdicts.read(device, question)
        with trust.trial():
            is_retiled = (
                verdict in (None, _AGREES)
                and hasattr(self._plan, "timed_sample")
                and tuning.answer_on(lambda: self._by_kernels(self._plan.timed_sample(call), request, device))
            )
            if verdict is None or is_retiled:
                verdict = self._verdict(sample, request, device)
                gpu_verdicts.write(device, question, verdict)
        if verdict != _AGREES:
            raise CompileFailure(f"{self._operation.name} disagrees with the reference on {device}: {verdict}")

    def _upstream(self, sample: Any, request: _Request) -> Named:
        shapes = self._signature.output_shapes(sample, self._signature.for_caller)
        dtypes = {name: sample[0].dtype if self._signature.operand(name).main else None for name in request.upstream}
        return {
            name: random_tensor(shapes[own_name(name)], dtype or torch.float32, seed)
            for seed, (name, dtype) in enumerate(dtypes.items(), 100)
        }

    def _by_kernels(self, sample: Any, request: _Request, device: torch.device) -> dict[str, Any]:
        signature = self._signature
        call = sample._replace(**{name: x.to(device) for name, x in signature.arrays(sample).items()})
        if not request.upstream:
            return self._plan.forward(call, request.wanted)
        outputs = self._plan.forward(call, signature.for_backward)
        saved = {name: outputs[name] for name in signature.saved if outputs[name] is not None}
        saved |= {name: x.to(device) for name, x in self._upstream(sample, request).items()}
        return self._plan.backward(call, saved, request.wanted)

    def _by_reference(self, sample: Any, request: _Request) -> Named:
        signature, upstream = self._signature, {name: x.float() for name, x in self._upstream(sample, request).items()}
        call = sample._replace(
            **{name: x.float() for name, x in signature.arrays(sample).items() if x.is_floating_point()}
        )
        if upstream:
            inputs = {name: getattr(call, name) for name in (*signature.main, *request.wanted)}
            return formulas.gradients(self._operation, call, inputs, upstream)
        outputs = self._operation.reference(arrays, call)._asdict()
        formed = signature.output_shapes(call, request.wanted)
        return {name: outputs[name] for name in formed if name not in signature.for_backward}

    def _verdict(self, sample: Any, request: _Request, device: torch.device) -> str:
        found = self._by_kernels(sample, request, device)
        for name, expected in self._by_reference(sample, request).items():
            share = error_share(found[name].cpu().float().sum_to_size(expected.shape), expected)
            if not share <= _TOLERANCES[sample[0].dtype]:
                return f"{'the gradient of ' if request.upstream else ''}{name} is off by {share:.1%} on a sample"
        return _AGREES
