"""Generation's two phases: reading the prompt, and then each new token, which must read all the weights."""

from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from heedful._models.weights.quantizing import bytes_read
from heedful._tools.diagnose.profile.measurements import Phases
from heedful._tools.diagnose.profile.subject import Subject, synchronise
from heedful._tools.diagnose.timing import interleaved

_ROUNDS, _MOST_PROBE_BYTES = 5, 1 << 30


def _weight_bytes(model: Any) -> int:
    """That a new token reads, in its products."""
    is_two_sided = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    others = set(model.get_encoder().modules()) if is_two_sided else set()
    if not is_two_sided and hasattr(model, "get_decoder"):  # a vision tower, say
        others = set(model.modules()) - {*model.get_decoder().modules(), model.get_output_embeddings()}
    return bytes_read(model, others)


def _reading(count: int, device: torch.device) -> Callable[[], None]:
    floats = torch.ones(count // 4, device=device)

    def read() -> None:
        floats.sum()
        synchronise(device)

    return read


def phases_of(subject: Subject) -> Phases | None:
    """None unless it generates several tokens."""
    tokens = subject.generate or 0
    if tokens < 2 or "max_new_tokens" in subject.inputs.keywords:
        return None
    weights = _weight_bytes(subject.model)
    probed, first = (
        min(max(weights, 4), _MOST_PROBE_BYTES),
        Subject(subject.model, subject.inputs, False, 1, subject.device),
    )
    runs = {"first": first.run, "all": subject.run, "reading": _reading(probed, subject.device)}
    seconds = interleaved(runs, _ROUNDS, lambda: None)
    token = median(whole - start for whole, start in zip(seconds["all"], seconds["first"], strict=True)) / (tokens - 1)
    if token <= 0:  # lost in the noise of a long prompt
        return None
    return Phases(median(seconds["first"]), token, weights, median(seconds["reading"]) * weights / probed / token)
