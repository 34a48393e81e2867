"""Going through a model's modules: what can be accelerated, how, and what cannot."""

import functools
import importlib
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from heedful._models import torch_layers
from heedful._models.families import family_of
from heedful._models.patches import Changes, all_or_nothing, changed_names, checked_model, original_class, patch_of
from heedful._models.vetting import described

IMPLEMENTATION = "_attn_implementation_internal"  # the public name would also set it on every sub-config
_FAST_PATH = "skips padding, and runs fused"


class _Finding(NamedTuple):
    summary: str  # of the change; without `change`, the reason for making none
    change: Callable[[Changes], None] | None = None
    is_made: bool = False


@dataclass(frozen=True)
class AccelerationReport:
    """By the modules' names: what runs on heedful, and what does not, with the reason."""

    changed: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        lines = []
        for title, entries in ("changed", self.changed), ("left", self.left):
            groups = Counter((re.sub(r"\b\d+\b", "*", name) or "the model", text) for name, text in entries.items())
            lines += [f"{title} {name}{f' ({count})' * (count > 1)}: {text}" for (name, text), count in groups.items()]
        return "\n".join(lines) or "heedful found no attention in this model"


def is_pretrained(module: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(module, base)


def use_heedful(changes: Changes, model: Any) -> None:
    importlib.import_module("heedful.hf")
    if model.config._attn_implementation != "heedful":
        changes.set(model, model.config, IMPLEMENTATION, "heedful")


def _transformers_finding(model: Any) -> _Finding:
    current = model.config._attn_implementation
    if current not in (None, "eager", "sdpa", "flex_attention", "heedful"):
        return _Finding(f"it was given attn_implementation={current!r}")
    # MPNet's own attention takes heedful's mask as a tensor, and its fast path takes it as padding.
    if not model._can_set_attn_implementation() and model.config.model_type != "mpnet":
        return _Finding("it does not use Transformers' attention interface")
    return _Finding("its attention runs on heedful", lambda changes: use_heedful(changes, model), current == "heedful")


def _keep_padding(changes: Changes, model: nn.Transformer) -> None:
    for layer in filter(family_of, model.encoder.modules()):
        changes.set(layer, layer, torch_layers.KEEPS_PADDING, True)


def _finding(module: nn.Module, trial: bool) -> _Finding | None:
    def patched(patch: Any, summary: str) -> _Finding:
        return _Finding(
            summary, functools.partial(Changes.patch, module=module, patch=patch), patch_of(module) is patch
        )

    kind: Any = original_class(module)
    if is_pretrained(module):
        return _transformers_finding(module)
    if family_of(module):
        layers: Any = (
            torch_layers if kind is nn.TransformerEncoderLayer else importlib.import_module("heedful._models.hf_layers")
        )
        reason = described(module, layers.ordinary) if trial else None
        if isinstance(reason, str):
            return _Finding(f"it takes the ordinary path, because {reason}")
        return patched(layers.fast_layer, _FAST_PATH)
    if isinstance(module, nn.Transformer):  # without memory_key_padding_mask, its decoder reads the padding
        made = any(torch_layers.KEEPS_PADDING in vars(layer) for layer in module.encoder.modules())
        return _Finding("its encoder computes its padding too", lambda changes: _keep_padding(changes, module), made)
    if isinstance(module, nn.TransformerEncoder) and (
        getattr(module, "use_nested_tensor", False) or "use_nested_tensor" in changed_names(module)
    ):
        made = not module.use_nested_tensor
        return _Finding(
            "leaves padding to its layers",
            lambda changes: changes.set(module, module, "use_nested_tensor", False),
            made,
        )
    if kind.forward is nn.MultiheadAttention.forward:
        reason = torch_layers.multihead_refusal(module)
        return (
            _Finding(reason)
            if reason
            else patched(torch_layers.multihead, "runs on heedful, unless need_weights is True")
        )
    if torch_layers.sdpa_methods(kind):
        return patched(torch_layers.sdpa_caller, "its calls of SDPA run on heedful")
    is_leaf = not any("attention" in type(part).__name__.lower() for part in list(module.modules())[1:])
    if (
        kind.__name__.lower().endswith("attention")
        and is_leaf
        and not kind.__module__.startswith(("transformers", "heedful"))
    ):
        return _Finding("it computes attention in a way of its own")
    return None


def _findings(model: nn.Module, trial: bool) -> Iterator[tuple[str, _Finding]]:
    # These keep PyTorch's choice of when to nest their input, since that decides what their padding holds.
    read_whole = [module.encoder for module in checked_model(model).modules() if isinstance(module, nn.Transformer)]
    for name, module in model.named_modules():
        if module not in read_whole and (finding := _finding(module, trial)):
            yield name, finding


def report(model: nn.Module) -> AccelerationReport:
    changed, left = {}, {}
    for name, finding in _findings(model, trial=True):
        if finding.is_made:
            changed[name] = finding.summary
        else:
            left[name] = "it has not been accelerated" if finding.change else finding.summary
    return AccelerationReport(changed, left)


def accelerate(model: nn.Module) -> None:
    """Layers are patched whatever their state, since each call decides anew: a hook or an adapter may go again."""
    findings = [finding for _, finding in _findings(model, trial=False) if finding.change]
    if not findings:
        warnings.warn(f"accelerate found nothing to change: {report(model)}", stacklevel=3)
    with all_or_nothing() as changes:
        for finding in findings:
            if finding.change and not finding.is_made:
                finding.change(changes)
