"""Going through a model's modules: what can be accelerated, how, and what cannot."""

import functools
import importlib
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from heedful._frameworks.transformers import implementation_of, release_refusal
from heedful._models import hybrids, int8, linears, padding, quantizing, stacks, torch_layers
from heedful._models.families import family_of, is_pretrained
from heedful._models.layer import is_conv1d
from heedful._models.patches import (
    Changes,
    Patch,
    all_or_nothing,
    changed_names,
    checked_model,
    forget,
    original_class,
    patch_of,
    undo_all,
)
from heedful._models.steps import STEP_OF, bound_layer
from heedful._models.vetting import vetted, weights_refusal
from heedful._ops import stand_in

_KNOWN_LIBRARIES = "builtins", "typing", "torch.", "transformers."
_PADDING = {True: "computes its padding", False: "skips padding", None: "skips padding only if nothing reads it"}
_IN_INT8 = "in int8, if gradients are off"


class _Finding(NamedTuple):
    summary: str  # of the change; without `change`, the reason for making none
    change: Callable[[Changes], None] | None = None
    is_made: bool = False


@dataclass(frozen=True)
class AccelerationReport:
    """By the modules' names: what runs on heedful; what does not, with the reason; and what calls have missed."""

    changed: dict[str, str]
    left: dict[str, str]
    notes: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for title, entries in ("changed", self.changed), ("left", self.left), ("note on", self.notes):
            groups = Counter((re.sub(r"\b\d+\b", "*", name) or "the model", text) for name, text in entries.items())
            lines += [f"{title} {name}{f' ({count})' * (count > 1)}: {text}" for (name, text), count in groups.items()]
        return "\n".join(lines) or "heedful found no attention in this model"


def _patched(module: nn.Module, patch: Patch, summary: str) -> _Finding:
    for base in original_class(module).__mro__:  # it may keep a registry, which a subclass of ours would enter
        if "__init_subclass__" in vars(base) and not base.__module__.startswith(_KNOWN_LIBRARIES):
            return _Finding(f"its {base.__name__} has an __init_subclass__, so heedful does not subclass it")
    return _Finding(summary, functools.partial(Changes.patch, module=module, patch=patch), patch_of(module) is patch)


def _model_finding(model: Any, for_report: bool) -> _Finding:
    if reason := release_refusal():
        return _Finding(reason)
    from heedful._models import hf_models

    if reason := hf_models.refusal(model):
        return _Finding(reason)
    if for_report and hf_models.was_switched_away(model):  # as Whisper does, for token timestamps
        return _Finding(f"it has since been set to {implementation_of(model.config)!r}; call accelerate again")
    is_mpnet = model.config.model_type == "mpnet"
    summary = "its layers are told its padding" if is_mpnet else "its attention runs on heedful"
    return _Finding(summary, functools.partial(hf_models.stand_in, model=model), hf_models.runs_on_heedful(model))


def _layer_finding(module: nn.Module, for_report: bool) -> _Finding:
    is_of_transformers = original_class(module).__module__.startswith("transformers.")
    layers: Any = importlib.import_module("heedful._models.hf_layers") if is_of_transformers else torch_layers
    is_block = not (is_of_transformers or isinstance(module, nn.TransformerEncoderLayer))
    patch = layers.fast_block if is_block else layers.fast_layer
    if not for_report:
        return _patched(module, patch, "")
    layer = layers.described(module)
    if reason := layer if isinstance(layer, str) else weights_refusal(layer):
        return _Finding(f"it takes the ordinary path, because {reason}")
    is_int8 = vars(layer.qkvo[0].module).get(int8.QUANTIZES, False)
    bound = bound_layer(vetted(module), layer, is_int8)
    if layer.is_decoder and isinstance(bound, str):
        return _Finding(f"it takes the ordinary path, because {bound}")
    summary = f"runs unfused, because {bound}" if isinstance(bound, str) else "runs fused in inference"
    summary += f" {_IN_INT8}" * (is_int8 and not isinstance(bound, str))
    if not (is_block or layer.is_decoder):
        summary = f"{_PADDING[padding.keeps_padding(module)]}, and {summary}"
    return _patched(module, patch, summary)


def _is_linear(module: nn.Module) -> bool:
    return original_class(module) is nn.Linear or is_conv1d(module)


def _linear_finding(module: nn.Module) -> _Finding:
    is_int8 = vars(module).get(int8.QUANTIZES, False)
    return _patched(
        module,
        linears.fast_conv1d if is_conv1d(module) else linears.fast_linear,
        f"runs {_IN_INT8}" if is_int8 else "runs on heedful's products where those are faster",
    )


def _nesting_finding(encoder: nn.TransformerEncoder) -> _Finding | None:
    """PyTorch nests the input of some calls, which leaves zeros at the padding. Kept padding must hold those too."""
    nests = getattr(encoder, "use_nested_tensor", False)
    if not nests and "use_nested_tensor" not in changed_names(encoder):
        return None
    should = not all(family_of(layer) and padding.keeps_padding(layer) is False for layer in encoder.layers)
    if should and nests:
        return None
    change = functools.partial(Changes.set, owner=encoder, target=encoder, name="use_nested_tensor", value=should)
    return _Finding("leaves padding to its layers", change, nests == should)


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.lower().endswith("attention")


def _holds_attention(module: nn.Module) -> bool:
    return any(_is_attention(part) for part in module.modules() if part is not module)


def _finding(module: nn.Module, for_report: bool) -> _Finding | None:
    kind: Any = original_class(module)
    if is_pretrained(module):
        return _model_finding(module, for_report)
    if _is_linear(module):
        return _linear_finding(module)
    if hybrids.is_recurrent(kind) and not release_refusal():
        return _patched(
            module, hybrids.recurrent_layer, "any delta rule, Mamba-2 scan and short convolution in it run on heedful"
        )
    if family_of(module) or hasattr(type(module), STEP_OF):
        return _layer_finding(module, for_report)
    if isinstance(module, nn.TransformerEncoderLayer) and not torch_layers.sdpa_methods(kind):
        return _Finding("a subclass has no fast path, and in inference PyTorch's own may bypass its attention module")
    if isinstance(module, nn.TransformerEncoder):
        return _nesting_finding(module)
    if kind.forward is nn.MultiheadAttention.forward:
        if reason := torch_layers.multihead_refusal(module):
            return _Finding(reason)
        return _patched(module, torch_layers.multihead, "runs on heedful, unless need_weights is True")
    if torch_layers.sdpa_methods(kind):
        return _patched(module, torch_layers.sdpa_caller, "its calls of SDPA run on heedful")
    if torch_layers.has_sdpa_processor(module):
        return _patched(module, torch_layers.processor_caller, "its processor's calls of SDPA run on heedful")
    is_foreign = not kind.__module__.startswith(("transformers.", "heedful."))
    if is_foreign and _is_attention(module) and not _holds_attention(module):
        return _Finding("heedful found no call of SDPA in its code")
    return None


def _findings(model: nn.Module, for_report: bool) -> Iterator[tuple[str, _Finding]]:
    for name, module in model.named_modules():
        if finding := _finding(module, for_report):
            yield name, finding


def _layers_without_fast_path(model: nn.Module) -> dict[str, str]:
    """A layer is a member of a list that holds an attention, and no other layer."""
    layers = {
        f"{name}.{index}".lstrip("."): member
        for name, members in model.named_modules()
        if isinstance(members, nn.ModuleList)
        for index, member in members.named_children()
        if _holds_attention(member) and not _is_attention(member)
    }
    return {
        name: f"there is no fast path for {type(layer).__name__}{' in a decoder' * getattr(layer, 'is_decoder', False)}"
        for name, layer in layers.items()
        if not (family_of(layer) or is_pretrained(layer) or any(other.startswith(f"{name}.") for other in layers))
    }


def report(model: nn.Module) -> AccelerationReport:
    changed, left = {}, _layers_without_fast_path(checked_model(model))
    for name, finding in _findings(model, for_report=True):
        module = model.get_submodule(name)
        if family_of(module) and not patch_of(module):  # a report leaves no trace on a plain layer
            forget(module)
        if finding.is_made and patch_of(module) and "forward" in vars(module):
            left[name] = "its forward has been replaced on the instance, as a device_map does, and may bypass heedful"
        elif finding.is_made:
            changed[name] = finding.summary
            left.pop(name, None)
        else:
            left[name] = "it has not been accelerated" if finding.change else finding.summary
    for name, module in model.named_modules():
        is_live = name in changed or implementation_of(getattr(module, "config", None)) == "heedful"
        if is_live and (reason := stand_in.last_refusal(module)):
            left.setdefault(name, f"its last call ran its own code, because {reason}")
    layers = tuple(f"{name}." for name in changed if hasattr(type(model.get_submodule(name)), STEP_OF))
    unlisted = {name for name, module in model.named_modules() if _is_linear(module)}
    changed = {name: text for name, text in changed.items() if not (name in unlisted and name.startswith(layers))}
    notes = {"": int8.note_on(model)}
    for name, module in model.named_modules():
        notes[name] = "; ".join(filter(None, (notes.get(name), padding.note_on(module))))
    left = {name: text for name, text in left.items() if name not in unlisted}
    return AccelerationReport(changed, left, {name: text for name, text in notes.items() if text})


def accelerate(model: nn.Module, quantize: str | None, padding_choice: str | None) -> None:
    """Layers are patched whatever their state, since each call decides anew: a hook or an adapter may go again."""
    checked_model(model)
    padding.check_choice(padding_choice)
    quantizing.check(model, quantize)
    with all_or_nothing() as changes:
        padding.choose(changes, model, padding_choice)
        findings = [finding for _, finding in _findings(model, for_report=False) if finding.change]
        if not findings:
            warnings.warn(f"accelerate found nothing to change: {report(model)}", stacklevel=3)
        for finding in findings:
            if finding.change and not finding.is_made:
                finding.change(changes)
        for module in model.modules():
            if original_class(module) in (nn.ModuleList, nn.Sequential) and any(
                hasattr(type(x), STEP_OF) for x in module.children()
            ):
                changes.patch(module, stacks.one_launch)
        quantizing.choose(changes, model, quantize)


def restore(model: nn.Module) -> None:
    undo_all(checked_model(model))
    for module in filter(is_pretrained, model.modules()):
        if release_refusal():
            return
        from heedful._models import hf_models

        hf_models.step_aside(module)
