"""The course of a profile: copy, compare the outputs, warm up, time, trace, probe."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from heedful._core.checks import check_flag, check_sizes
from heedful._cpu.products.choice import product_for
from heedful._frameworks.torch import private
from heedful._models import acceleration_report
from heedful._models.weights.quantizing import formats_in
from heedful._tools.diagnose.profile import probes
from heedful._tools.diagnose.profile.breakdown import side
from heedful._tools.diagnose.profile.difference import difference
from heedful._tools.diagnose.profile.linearizing import fitted_copy
from heedful._tools.diagnose.profile.measurements import Measurements
from heedful._tools.diagnose.profile.operators import Trace, trace
from heedful._tools.diagnose.profile.options import accelerated, explored, speedup_when_skipping, with_attention_in_int8
from heedful._tools.diagnose.profile.phases import phases_of
from heedful._tools.diagnose.profile.report import Report
from heedful._tools.diagnose.profile.subject import Inputs, Subject, checked_inputs, own_random_state, stand_in
from heedful._tools.diagnose.timing import interleaved

STAGES = "comparing the outputs", "warming up", "timing", "tracing", "probing"
_SLOW_ROUND_SECONDS = 4.0  # beyond it, five rounds in place of nine, and one trace in place of three
_OUT_OF_MEMORY = "can't allocate memory", "out of memory", "bad_alloc", "overflow", "could not allocate"


@contextlib.contextmanager
def fitting(problem: str) -> Iterator[None]:
    """Turn each allocator's own way of failing into a MemoryError."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or any(words in str(error).lower() for words in _OUT_OF_MEMORY):
            raise MemoryError(f"{problem}; try a smaller batch or length") from error
        raise


@contextlib.contextmanager
def _blaming(name: str, inputs: Inputs) -> Iterator[None]:
    try:
        with fitting(f"the {name} does not fit in memory with {inputs.description}"):
            yield
    except MemoryError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip()}"
        raise ValueError(f"the {name} rejects its inputs, {inputs.description}: {reason}") from error


def _device_of(model: Any, inputs: Inputs) -> torch.device:
    devices = [x.device for x in (*model.parameters(), *inputs.tensors)]
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    if device.type == "meta":
        raise ValueError("the model and its inputs must hold values, got tensors on meta; load the weights first")
    return device


def _missed(candidate: Any) -> dict[str, str]:
    """After its last call. A candidate that heedful has not touched has missed nothing."""
    report = acceleration_report(candidate)
    return report.left if report.changed else {}


def _traced(subject: Subject, count: int, uses: list[probes.LinearUse]) -> Trace:
    """The fastest of a few, which the machine disturbed least."""
    with probes.watching_other_libraries(subject.model, uses):
        traces = [(trace(subject.run, subject.device), subject.gradient_addresses) for _ in range(count)]
    found, subject.gradient_addresses = min(traces, key=lambda each: each[0].seconds)
    uses += probes.own_linear_uses(found, subject.device)
    return found


def _measured(subjects: dict[str, Subject], begin: Callable[[str], None], advance: Callable[[], None]) -> Measurements:
    baseline, stages = subjects["model"], iter(STAGES)
    inputs, device, outputs = baseline.inputs, baseline.device, []
    begin(next(stages))
    for name, subject in subjects.items():
        with _blaming(name, inputs):
            outputs.append(subject.outputs())
    apart = difference(*outputs)
    outputs.clear()

    begin(next(stages))
    start = time.perf_counter()
    for name, subject in subjects.items():
        with _blaming(name, inputs):
            subject.run()
    is_slow = time.perf_counter() - start > _SLOW_ROUND_SECONDS
    begin(next(stages))
    samples = interleaved({name: subject.run for name, subject in subjects.items()}, 5 if is_slow else 9, advance)

    missed = _missed(subjects["candidate"].model)  # before the profiler, under which some calls take other paths

    begin(next(stages))
    uses: list[probes.LinearUse] = []
    count = 1 if is_slow or baseline.generate else 3
    traces = {name: _traced(subject, count, uses) for name, subject in subjects.items()}

    begin(next(stages))
    old, new = [
        dataclasses.replace(
            side(subject, traces[name], samples[name]),
            dtype=subject.dtype,
            is_int8=bool(formats_in(subject.model)),
            packed_in=min(formats_in(subject.model), default=None),
            phases=phases_of(subject),
        )
        for name, subject in subjects.items()
    ]
    longest = max(uses, key=lambda use: use.shape[-2], default=None)
    masks = [real for batch in inputs.batches if (real := batch.real_tokens(baseline.model)) is not None]
    return Measurements(
        baseline=old,
        candidate=new,
        task="generation" if baseline.generate else "training" if baseline.train else "inference",
        inputs=inputs.description,
        device=str(device),
        threads=torch.get_num_threads(),
        difference=apart,
        tokens=sum(real.numel() for real in masks),
        padded_tokens=sum(int((~real).sum()) for real in masks),
        break_even=probes.break_even(longest, baseline.train, device) if longest and longest.shape[-2] > 1 else None,
        half_precision=next(filter(None, (probes.half_precision(each, device) for each in traces.values())), None),
        batch=inputs.batch_size,
        sorted_batches=len(inputs.batches) if inputs.later else 0,
        has_fast_bfloat16=device.type != "cpu" or product_for("bfloat16") == "bfloat16",
        missed=missed,
        skipping_speedup=speedup_when_skipping(baseline, subjects["candidate"]),
        int8_attention=with_attention_in_int8(subjects["candidate"], new),
    )


def measure(
    model: Any,
    inputs: Any,
    candidate: Any,
    train: bool,
    generate: int | None,
    begin: Callable[[str], None] = lambda stage: None,
    advance: Callable[[], None] = lambda: None,
    explore: bool = False,
    data: Any = None,
) -> Report:
    """`begin` is called with each of the STAGES and perhaps one more, and `advance` after each round of the timing."""
    check_sizes(generate=generate)
    if check_flag("train", train) and generate:
        raise ValueError("train and generate exclude each other, got both; profile one at a time")
    check_flag("explore", explore)
    if data is not None and candidate is not None:
        raise ValueError("data and candidate exclude each other, got both; data makes a candidate of its own")
    if private.is_profiling():
        raise ValueError("profile uses PyTorch's profiler, which is already running; call it outside of that")
    with torch.inference_mode(False):
        given, models = checked_inputs(inputs, model), {"model": stand_in("model", model)}
        if given.method != "__call__" and (train or generate):
            raise ValueError(
                f"texts go through {given.method}(), which neither trains nor generates; pass their tokens"
            )
        device = _device_of(model, given)
        with own_random_state(device):
            candidate, linearization = (candidate, None) if data is None else fitted_copy(model, data)
            models["candidate"] = (
                accelerated(stand_in("model", model)) if candidate is None else stand_in("candidate", candidate)
            )
            for name, each in models.items():
                if generate and not hasattr(each, "generate"):
                    raise ValueError(f"generate needs a {name} with a generate method, got a {type(each).__name__}")
            subjects = {name: Subject(each, given, train, generate, device) for name, each in models.items()}
            found = dataclasses.replace(_measured(subjects, begin, advance), linearization=linearization)
            if explore:
                begin("exploring")
                options, failed = explored(subjects["model"], advance)
                found = dataclasses.replace(found, options=options, failed_options=failed)
            return Report(found)
