"""`acceleration_report`: what runs on heedful, as of each module's last call."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from heedful._cpu.products.formats import FORMATS
from heedful._frameworks.transformers import implementation_of
from heedful._models import pickles, survey
from heedful._models.patches import checked_model, patches_of
from heedful._models.recording.record import Recording
from heedful._models.running import packed, padding
from heedful._models.running.units import unit_of
from heedful._models.weights import copies, quantizing
from heedful._ops import stand_in

_PADDING = {True: "computes its padding", False: "skips padding", None: "skips padding only if nothing reads it"}
_BYPASSED = "its forward has been replaced on the instance, as a device_map does, and may bypass heedful"


@dataclass(frozen=True)
class AccelerationReport:
    """By the modules' names: what runs on heedful; what does not, with the reason; and what calls have missed."""

    changed: dict[str, str]
    left: dict[str, str]
    notes: dict[str, str] = field(default_factory=dict)
    fused_share: float | None = None  # of the weights in the layers that have been called
    weight_bytes: dict[str, int] = field(default_factory=dict)  # that the model holds, by format or dtype

    def __str__(self) -> str:
        lines = []
        for title, entries in ("changed", self.changed), ("left", self.left), ("note on", self.notes):
            groups = defaultdict(list)
            for name, text in entries.items():
                groups[re.sub(r"\b\d+\b", "*", name), text].append(name or "the model")
            for (pattern, text), names in groups.items():
                lines.append(f"{title} {f'{pattern} ({len(names)})' if names[1:] else names[0]}: {text}")
        lines += [] if self.fused_share is None else [f"{self.fused_share:.0%} of the layers' weights ran fused"]
        if not self.weight_bytes.keys().isdisjoint(FORMATS):
            lines.append(
                "it holds " + ", ".join(f"{size / 1e6:,.1f} MB in {x}" for x, size in self.weight_bytes.items())
            )
        return "\n".join(lines) or "heedful found no attention in this model"


class _Survey:
    def __init__(self, model: nn.Module) -> None:
        self.changed: dict[str, str] = {}
        self.left: dict[str, str] = {}
        self.covered: list[str] = []  # the starts of the names within modules that need no further lines
        self.stopped: dict[str, str] = {}  # by such a start, why its module ran its own code
        self.called: dict[int, int] = {}  # the sizes of weights, by their ids
        self.fused: dict[int, int] = {}
        self.names = {module: name for name, module in model.named_modules()}

    def _is_covered(self, name: str) -> bool:
        return name.startswith(tuple(self.covered))

    def _enter(self, name: str, module: nn.Module, finding: survey.Finding) -> None:
        if finding.is_made and patches_of(module) and "forward" in vars(module):
            self.left[name] = _BYPASSED
        elif finding.is_made:
            self.changed.setdefault(name, finding.summary)
        else:
            self.left.setdefault(name, "it has not been accelerated" if finding.change else finding.summary)

    def add_unit(self, name: str, module: nn.Module, is_part: bool) -> None:
        finding = survey.fusion_finding(module)
        outcome: Any = unit_of(module).outcome if finding.is_made else None
        if self._is_covered(name) or (is_part and outcome is None):
            return
        sizes = {id(x): x.numel() for x in survey.matrices_in(module)}
        self.called |= {} if outcome is None else sizes
        if isinstance(outcome, str) and outcome != packed.SKIPS:
            holders = (reason for start, reason in self.stopped.items() if name.startswith(start))
            if not any(reason in (outcome, packed.SKIPS) for reason in holders):  # its layer's line says it all
                self.left[name] = f"it ran its own code, because {outcome}"
            self.stopped[f"{name}." if name else ""] = outcome
            return
        self.stopped |= {f"{name}." if name else "": outcome} if outcome == packed.SKIPS else {}
        is_fused = isinstance(outcome, Recording)
        summary = (
            "runs fused" if is_fused else outcome or "runs fused in inference, if its first call shows that it can"
        )
        if outcome != packed.SKIPS and (precision := survey.precision_of(module)):
            summary += f", {precision}"
        if is_fused and any(attended.in_int8 for attended in outcome.attentions):
            summary += ", with attention in int8"
        if is_fused and any(attended.cache and attended.cache.is_paged for attended in outcome.attentions):
            summary += ", on the pages of continuous batching"
        elif is_fused and outcome.deciding and not is_part:
            summary += f", and {_PADDING[padding.keeps_padding(module)]}"
        self._enter(name, module, finding._replace(summary=summary or finding.summary) if finding.change else finding)
        if is_fused and outcome.left_to_pytorch:
            self.left[name] = f"a part of it ran its own code between two launches, because {outcome.left_to_pytorch}"
        self.fused |= sizes if is_fused else {}
        self.covered += [f"{name}." if name else ""] * (finding.is_made and outcome != packed.SKIPS)

    def add_module(self, name: str, module: nn.Module) -> None:
        is_fused = f"{name}." in self.covered or self._is_covered(name)
        if not is_fused and (finding := survey.finding_for(module, for_report=True)):
            if not survey.is_linear(module):
                self._enter(name, module, finding)
            elif finding.is_made:
                self.changed[name] = finding.summary
        is_live = name in self.changed or implementation_of(getattr(module, "config", None)) == "heedful"
        if is_live and not is_fused and (reason := stand_in.last_refusal(module)):
            self.left[name] = f"its last call ran its own code, because {reason}"


def _linearizing_note(module: nn.Module) -> str | None:
    if "linearized" not in patches_of(module) and "heedful_why_exact" not in vars(module):
        return None
    return pickles.resolved("linearizing.linearized:note_on")(module)


def report(model: nn.Module) -> AccelerationReport:
    found = _Survey(checked_model(model))
    for unit in survey.units_in(model):
        found.add_unit(*unit)
    notes = {"": copies.note_on(model)} | {
        name: f"not packed, because {why}" for name, why in quantizing.large_floats(model)
    }
    for module, name in found.names.items():
        found.add_module(name, module)
        notes[name] = "; ".join(filter(None, (notes.get(name), padding.note_on(module), _linearizing_note(module))))
    order = list(found.names.values())
    changed, left = ({name: lines[name] for name in order if name in lines} for lines in (found.changed, found.left))
    share = sum(found.fused.values()) / sum(found.called.values()) if found.called else None
    return AccelerationReport(
        changed, left, {name: text for name, text in notes.items() if text}, share, quantizing.bytes_by_format(model)
    )
