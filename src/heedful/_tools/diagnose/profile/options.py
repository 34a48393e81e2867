"""The ways to run a model that `explore` tries."""

import functools
import warnings
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from heedful._cpu.products.formats import FORMATS
from heedful._models import accelerate
from heedful._models.running import padding
from heedful._ops.stand_in import PRECISION
from heedful._tools.diagnose.profile.difference import difference
from heedful._tools.diagnose.profile.measurements import AS_IT_IS, Option, Side
from heedful._tools.diagnose.profile.subject import Subject, stand_in
from heedful._tools.diagnose.timing import interleaved

_ROUNDS = 5
_LEAST_KEYS, _LEAST_SHARE = 512, 0.1  # below either, attention in int8 is not worth trying


def accelerated(model: Any, **options: Any) -> Any:
    with warnings.catch_warnings():  # the report says so
        warnings.filterwarnings("ignore", "accelerate found nothing")
        return accelerate(model, **options)


def _speedup(baseline_seconds: list[float], seconds: list[float]) -> float:
    return median(old / new for old, new in zip(baseline_seconds, seconds, strict=True))


def speedup_when_skipping(baseline: Subject, candidate: Subject) -> float | None:
    """With padding="skip"; None unless the candidate has computed padding for want of that."""
    if not any(map(padding.note_on, candidate.model.modules())):
        return None
    model = accelerated(stand_in("candidate", candidate.model), padding="skip")
    skipping = Subject(model.train(baseline.train), baseline.inputs, baseline.train, baseline.generate, baseline.device)
    skipping.run()
    runs = {"baseline": baseline.run, "skipping": skipping.run}
    return _speedup(*interleaved(runs, _ROUNDS, advance=lambda: None).values())


def with_attention_in_int8(candidate: Subject, side: Side) -> Option | None:
    """Beside the candidate; None if it could not gain."""
    is_long = any(calls.keys >= _LEAST_KEYS for calls in side.calls) and side.attention_share >= _LEAST_SHARE
    has_it = any(vars(module).get(PRECISION) for module in candidate.model.modules())
    if has_it or not is_long or candidate.train or candidate.device.type != "cpu":
        return None
    model = accelerated(stand_in("candidate", candidate.model), attention="int8")
    rounded = Subject(model, candidate.inputs, False, candidate.generate, candidate.device)
    apart = difference(candidate.outputs(), rounded.outputs()).relative
    rounded.run()
    exact, own = interleaved({"candidate": candidate.run, "int8": rounded.run}, _ROUNDS, advance=lambda: None).values()
    return Option('accelerate(model, attention="int8")', _speedup(exact, own), apart, median(own))


def _makers(baseline: Subject) -> dict[str, Callable[[], Subject]]:
    """By the line of code that does the same."""

    def changed(dtype: torch.dtype | None = None, **options: Any) -> Subject:
        model = accelerated(stand_in("model", baseline.model).to(dtype=dtype), **options)
        return Subject(model, baseline.inputs.cast(dtype), baseline.train, baseline.generate, baseline.device)

    makers: dict[str, Callable[[], Subject]] = {"heedful.accelerate(model)": changed}
    if baseline.dtype != "bfloat16":
        has_floats = any(x.is_floating_point() for x in baseline.inputs.tensors)
        code = "heedful.accelerate(model.bfloat16())" + "  # and cast the inputs" * has_floats
        makers[code] = lambda: changed(torch.bfloat16)
    if baseline.device.type == "cpu" and not baseline.train:
        for name in FORMATS:
            makers[f'heedful.accelerate(model, quantize="{name}")'] = functools.partial(changed, quantize=name)
    return makers


def explored(baseline: Subject, advance: Callable[[], None]) -> tuple[tuple[Option, ...], dict[str, str]]:
    """The options, fastest first; and why any others did not run."""
    expected, runs, failures = baseline.outputs(), {AS_IT_IS: baseline.run}, {}
    differences: dict[str, float | None] = {AS_IT_IS: 0.0}
    for code, make in _makers(baseline).items():
        try:
            subject = make()
            differences[code] = difference(expected, subject.outputs()).relative
            subject.run()
        except Exception as error:  # a model may lack an operation in bfloat16, say
            failures[code] = f"{type(error).__name__}: {str(error).strip()}"
        else:
            runs[code] = subject.run
    seconds = interleaved(runs, _ROUNDS, advance)
    options = [
        Option(code, _speedup(seconds[AS_IT_IS], own), differences[code], median(own)) for code, own in seconds.items()
    ]
    return tuple(sorted(options, key=lambda option: -option.speedup)), failures
