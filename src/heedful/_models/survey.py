"""Going through a model's modules: what can be accelerated, how, and what cannot."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from heedful._frameworks.torch import private
from heedful._frameworks.transformers import implementation_of, release_refusal
from heedful._models import pytorch_layers, sdpa_callers
from heedful._models.patches import (
    Changes,
    all_or_nothing,
    changed_names,
    checked_model,
    forget,
    may_run_fused,
    original_class,
    patches_of,
    undo_all,
)
from heedful._models.recording.watch import is_heedfuls
from heedful._models.running import padding
from heedful._models.transformers import hybrids
from heedful._models.transformers.steps import tail_of
from heedful._models.transformers.stock import is_pretrained
from heedful._models.weights import quantizing
from heedful._models.weights.copies import chosen_format
from heedful._models.weights.kinds import is_conv1d, is_experts
from heedful._ops.attention.precision import check_precision
from heedful._ops.stand_in import PRECISION

_KNOWN_LIBRARIES = "builtins", "typing", "torch.", "transformers."
_LISTS = nn.ModuleList, nn.Sequential
_COMPILED = torch.jit.ScriptModule, torch.fx.GraphModule


class Finding(NamedTuple):
    summary: str  # of the change; without `change`, the reason for making none
    change: Callable[[Changes], None] | None = None
    is_made: bool = False


def _patched(module: nn.Module, patch: str, summary: str) -> Finding:
    for base in original_class(module).__mro__:  # it may keep a registry, which a subclass of ours would enter
        if "__init_subclass__" in vars(base) and not base.__module__.startswith(_KNOWN_LIBRARIES):
            return Finding(f"its {base.__name__} has an __init_subclass__, so heedful does not subclass it")
    return Finding(summary, functools.partial(Changes.patch, module=module, patch=patch), patch in patches_of(module))


def _model_finding(model: Any, for_report: bool) -> Finding:
    if reason := release_refusal():
        return Finding(reason)
    from heedful._models.transformers import models

    if reason := models.refusal(model):
        return Finding(reason)
    if for_report and models.was_switched_away(model):  # as Whisper does, for token timestamps
        return Finding(f"it has since been set to {implementation_of(model.config)!r}; call accelerate again")
    is_mpnet = model.config.model_type == "mpnet"
    summary = "its layers are told its padding" if is_mpnet else "its attention runs on heedful"
    return Finding(summary, functools.partial(models.stand_in, model=model), models.runs_on_heedful(model))


def is_linear(module: nn.Module) -> bool:
    return original_class(module) is nn.Linear or is_conv1d(module)


def precision_of(module: nn.Module) -> str | None:
    has_originals = any(map(chosen_format, module.modules()))
    formats = " and ".join(quantizing.formats_in(module))
    return f"in {formats}{', if gradients are off' * has_originals}" if formats else None


def _linear_finding(module: nn.Module) -> Finding:
    summary = (
        f"runs {precision}"
        if (precision := precision_of(module))
        else "runs on heedful's products where those are faster"
    )
    return _patched(module, "conv1d" if is_conv1d(module) else "linear", summary)


def _nesting_finding(encoder: nn.TransformerEncoder) -> Finding | None:
    """PyTorch nests the input of some calls, which leaves zeros at the padding. Kept padding must hold those too."""
    nests = getattr(encoder, "use_nested_tensor", False)
    if not nests and "use_nested_tensor" not in changed_names(encoder):
        return None
    should = not all(padding.keeps_padding(layer) is False for layer in encoder.layers)
    if should and nests:
        return None
    change = functools.partial(Changes.set, owner=encoder, target=encoder, name="use_nested_tensor", value=should)
    return Finding("leaves padding to its layers", change, nests == should)


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.lower().endswith("attention")


def finding_for(module: nn.Module, for_report: bool) -> Finding | None:
    """About the code that it runs when it is not fused."""
    kind: Any = original_class(module)
    if is_pretrained(module):
        return _model_finding(module, for_report)
    if is_linear(module):
        return _linear_finding(module)
    if is_experts(module) and not release_refusal():
        return _patched(module, "experts", f"runs {precision_of(module) or 'its own code, unless its layer is fused'}")
    if hybrids.is_recurrent(kind) and not release_refusal():
        return _patched(module, "recurrent", "any delta rule, Mamba-2 scan and short convolution in it run on heedful")
    if isinstance(module, nn.TransformerEncoder):
        return _nesting_finding(module)
    if kind.forward is nn.MultiheadAttention.forward:
        if reason := pytorch_layers.multihead_refusal(module):
            return Finding(reason)
        return _patched(module, "multihead", "runs on heedful, unless need_weights is True")
    if sdpa_callers.sdpa_methods(kind):
        return _patched(module, "sdpa", "its calls of SDPA run on heedful")
    if sdpa_callers.has_sdpa_processor(module):
        return _patched(module, "processor", "its processor's calls of SDPA run on heedful")
    is_foreign = not kind.__module__.startswith(("transformers.", "heedful."))
    if is_foreign and _is_attention(module) and sum(map(_is_attention, module.modules())) == 1:
        return Finding("heedful found no call of SDPA in its code")
    return None


def matrices_in(module: nn.Module) -> list[nn.Parameter]:
    """Its parameters that may be the weights of products."""
    return [
        x
        for part in module.modules()
        for x in private.own_parameters(part).values()
        if x is not None
        and not (nn.parameter.is_lazy(x) or isinstance(part, nn.Embedding))
        and x.ndim == 2 + is_experts(part)
    ]


def _is_composite(module: nn.Module) -> bool:
    return len(matrices_in(module)) > 1


def _is_stack(module: nn.Module) -> bool:
    """A list of layers, or of experts, unlike a list of one layer's different parts."""
    members = list(module.children()) if isinstance(module, _LISTS) else []
    kinds = Counter(original_class(member) for member in members if _is_composite(member))
    return bool(kinds) and (len(members) == 1 or max(kinds.values()) > 1)


def _may_fuse(module: nn.Module) -> bool:
    kind: Any = original_class(module)
    if may_run_fused(module) or is_experts(module):
        return not is_experts(module)
    if is_pretrained(module) or isinstance(module, (*_LISTS, *_COMPILED, nn.MultiheadAttention, nn.RNNBase)):
        return False
    is_changeable = not kind.__module__.startswith(("torch._dynamo", "torch.nn.utils", "torch.nn.parallel"))
    if kind.forward is nn.Module.forward or is_heedfuls(kind.__module__) or not is_changeable:
        return False
    if not _is_composite(module) or (kind.__module__.startswith("transformers.") and release_refusal()):
        return False
    return not any(_is_stack(part) or is_pretrained(part) for part in module.modules())


def fusion_finding(module: nn.Module) -> Finding:
    is_pytorchs = original_class(module).forward is nn.TransformerEncoderLayer.forward  # type: ignore[attr-defined]
    return _patched(module, "encoder layer" if is_pytorchs else "fused", "")


def units_in(module: nn.Module, name: str = "", is_part: bool = False) -> Iterator[tuple[str, nn.Module, bool]]:
    """The modules that may run fused, and whether each is only a part of a layer, which runs if its layer does not."""
    if is_unit := _may_fuse(module):
        yield name, module, is_part
    for child_name, child in module.named_children():
        stands_alone = not isinstance(module, _LISTS) and _may_fuse(child)  # as in a layer that has a list of experts
        yield from units_in(child, f"{name}.{child_name}".lstrip("."), is_part or is_unit or stands_alone)


def accelerate(model: nn.Module, quantize: str | None, attention: str | None, padding_choice: str | None) -> bool:
    """Whether there was anything to change. Layers are patched whatever their state, since each call decides anew."""
    checked_model(model)
    padding.check_choice(padding_choice)
    check_precision("attention", attention)
    quantizing.check(model, quantize)
    units = list(units_in(model))
    layers, parts = ([module for _, module, is_part in units if is_part == wanted] for wanted in (False, True))
    with all_or_nothing() as changes:
        padding.choose(changes, layers, parts, padding_choice)
        findings = [finding_for(module, for_report=False) for module in model.modules()]
        findings += [fusion_finding(module) for module in dict.fromkeys(layers + parts)]
        wanted = [finding for finding in findings if finding and finding.change]
        for _, change, is_made in wanted:
            if change and not is_made:
                change(changes)
        for module in model.modules():
            if original_class(module) in _LISTS and not set(layers).isdisjoint(module.children()):
                changes.patch(module, "list")
        for module in tail_of(model) if layers and not release_refusal() else ():
            if change := _patched(module, "tail", "").change:
                change(changes)
        quantizing.choose(changes, model, quantize)
        for module in model.modules() if attention else ():
            if (
                PRECISION not in vars(module)
                and (private.children_of(module) or patches_of(module))
                and not is_linear(module)
            ):
                changes.set(module, module, PRECISION, attention)
                forget(module)
    return bool(wanted)


def restore(model: nn.Module) -> None:
    undo_all(checked_model(model))
    for module in filter(is_pretrained, model.modules()):
        if release_refusal():
            return
        from heedful._models.transformers import models

        models.step_aside(module)
