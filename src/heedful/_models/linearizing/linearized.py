"""Changing a model's attention modules, and recording in its config how."""

import copy
import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from heedful._core.checks import check_sizes
from heedful._models.config_files import RECORD
from heedful._models.linearizing import attending, fitting
from heedful._models.linearizing.data import pieces_in, too_short
from heedful._models.linearizing.layers import has_own_window, head_size, least_window, number_in, self_attentions
from heedful._models.patches import Changes, all_or_nothing, patches_of, temporarily
from heedful._models.transformers.models import set_implementation
from heedful._models.transformers.stock import is_pretrained
from heedful._ops.linear import random_projection
from heedful._ops.transformer.spec import FIRST_KEYS, FeatureMaps
from heedful.hf._implementation import NAME

_DEFAULTS = {"num_features": 256, "window": None, "seed": 0}
_LEAST_FITTED_WINDOW = 64
IS_LOADED = "favor_is_loaded"  # on a layer that its config made linear, until `linearize` is called on it
WHY_EXACT = "heedful_why_exact"  # on a layer that `linearize` has left
Settings = dict[str, Any]  # the arguments of `linearize`, and under "fit" what the fit has found out


def settings_of(module: Any) -> Settings | None:
    """None unless it is linearized. In a pickle of heedful 0.1.0, only its config has them."""
    if "linearized" not in patches_of(module):
        return None
    return vars(module).get("favor_settings") or getattr(module.config, RECORD, _DEFAULTS)


def projection_for(module: Any, settings: Settings) -> Tensor:
    """The same for a layer whatever is loaded around it, as when T5's encoder is loaded alone."""
    is_decoder = getattr(module, "is_decoder", False) or getattr(module, "is_causal", False)
    seed = (settings["seed"] << 16) + 2 * (getattr(module, "layer_idx", None) or 0) + bool(is_decoder)
    return torch.from_numpy(random_projection(settings["num_features"], head_size(module), seed=seed))


def linearize_layer(changes: Changes, module: Any, settings: Settings, maps: Iterable[Tensor] | None = None) -> None:
    """Without their `maps`, fitted settings get room for a checkpoint's."""
    weights = list(module.parameters())
    if fit := settings.get("fit"):
        shapes = FeatureMaps.shapes(fit["heads"], fit["kv_heads"], fit["dim"], settings["num_features"])
        trains = all(x.requires_grad for x in weights)
        for name, x in zip(attending.MAP_NAMES, maps or map(torch.zeros, shapes), strict=True):
            changes.set(module, module, name, nn.Parameter(x, trains))
    else:
        changes.add_buffer(module, "favor_projection", projection_for(module, settings).to(weights[0].device))
    changes.set(
        module, module, "favor_window", least_window(module) if settings["window"] is None else settings["window"]
    )
    changes.set(module, module, "favor_settings", settings)
    changes.patch(module, "linearized")


def named_layers(model: Any) -> dict[str, nn.Module]:
    """Its self-attentions, by names that are the same under any head."""
    prefix = f"{model.base_model_prefix}."
    return {name.removeprefix(prefix): module for name, module in self_attentions(model).items()}


def record_of(model: Any) -> dict[str, Any] | None:
    """The settings of all its layers; or, if they differ, `{"layers": {name: settings}}`."""
    settings = {name: settings_of(module) for name, module in named_layers(model).items()}
    if not (given := {name: each for name, each in settings.items() if each}):
        return None
    first, *others = settings.values()
    return first if first and "fit" not in first and all(each == first for each in others) else {"layers": given}


def set_record(changes: Changes, model: Any, record: dict[str, Any]) -> None:
    vars(model.config).pop(RECORD, None)  # so that `restore` leaves none behind
    changes.set(model, model.config, RECORD, record)


def _owners(model: nn.Module) -> list[Any]:
    """The Transformers models in it that hold such layers. They make the masks."""
    return [part for part in model.modules() if is_pretrained(part) and self_attentions(part)]


def give_masks_as_structure(changes: Changes, model: nn.Module, modules: Iterable[nn.Module]) -> None:
    """Select heedful for these modules and the models around them, which may hold copies of one config."""
    modules = dict.fromkeys(modules)
    for owner in _owners(model):
        if not modules.keys().isdisjoint(owner.modules()):
            set_implementation(changes, owner, NAME)
    for module in modules:
        set_implementation(changes, module, NAME)


def _unshare_configs(owners: list[Any]) -> None:
    """Another model may have been built from the same config. `restore` keeps the copies, and later edits with them."""
    copies: dict[int, Any] = {}
    for part in {part: None for owner in owners for part in owner.modules() if "config" in vars(part)}:
        part.config = copy.deepcopy(part.config, copies)


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _checked(settings: Settings, modules: Iterable[Any], has_data: bool) -> Settings:
    num_features, window, seed = (settings[name] for name in _DEFAULTS)
    check_sizes(num_features=num_features)
    least = max(has_data, *map(least_window, modules))
    if window is not None and (not _is_integer(window) or window < least):
        reason = "; its position bias varies up to that distance" if least > 1 else ""
        raise ValueError(f"window must be None or an integer of at least {least:d} here, got {window!r}{reason}")
    if not _is_integer(seed):
        raise TypeError(f"seed must be an integer, got {seed!r}")
    return {name: None if value is None else int(value) for name, value in settings.items()}  # a config is JSON


def _left_exact(layers: dict[str, Any], exact_layers: Any, has_data: bool) -> tuple[dict[Any, str], int]:
    """Those that are known before any fit, and why; and how many more the fit is to choose."""
    left = {x: "it has a window of its own" for x in layers.values() if has_own_window(x)}
    left, known = left if len(left) < len(layers) else {}, sorted(set(map(number_in, layers)))
    if _is_integer(exact_layers):
        if not 0 <= exact_layers <= len(layers):
            raise ValueError(f"exact_layers must be from 0 to {len(layers)} for this model, got {exact_layers}")
        if exact_layers and not has_data:
            raise ValueError(
                "only a fit tells which layers are worst; pass data, or list their numbers in exact_layers"
            )
        return left, int(exact_layers)
    if isinstance(exact_layers, str) or not isinstance(exact_layers, Iterable):
        raise TypeError(f"exact_layers must be a count, or a list of layers' numbers, got {exact_layers!r}")
    listed = list(exact_layers)
    if not all(_is_integer(number) and number in known for number in listed):
        raise ValueError(f"exact_layers may list the numbers {known} for this model, got {listed}")
    return left | {module: "exact_layers lists it" for name, module in layers.items() if number_in(name) in listed}, 0


def _fits(model: nn.Module, modules: list[Any], settings: Settings, data: Any, worst: int) -> dict[Any, Any]:
    """For each module, its settings and maps; or why it stays exact."""
    own = {x: settings | {"window": settings["window"] or max(least_window(x), _LEAST_FITTED_WINDOW)} for x in modules}
    least = min(each["window"] + 2 + FIRST_KEYS * bool(getattr(x, "is_causal", False)) for x, each in own.items())
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]), temporarily() as changes:
        torch.default_generator.manual_seed(settings["seed"] % 2**63)  # for a DataLoader that shuffles
        give_masks_as_structure(changes, model, modules)
        found = fitting.fit(model, own, pieces_in(data, model, least, settings["seed"]))
    fits = {module: fit for module, fit in found.items() if isinstance(fit, fitting.Fit)}
    if not fits:
        reason = next(iter(found.values()))
        raise too_short(least) if reason == fitting.NO_FAR_KEY else ValueError(f"no layer could be fitted: {reason}")
    outcomes: dict[Any, Any] = dict(found)
    for rank, (module, (maps, facts)) in enumerate(sorted(fits.items(), key=lambda each: -each[1].facts["error"])):
        sizes = {"heads": len(maps.query_weight), "kv_heads": len(maps.key_weight), "dim": maps.key_weight.shape[1]}
        why_exact = f"it fitted worst, with an error of {facts['error']:.1%}"
        outcomes[module] = why_exact if rank < worst else (own[module] | {"fit": facts | sizes}, maps)
    return outcomes


def linearize(model: nn.Module, data: Any, exact_layers: Any, settings: Settings) -> None:
    if not (layers := self_attentions(model)):
        raise ValueError(f"{type(model).__name__} has no self-attention that calls Transformers' attention interface")
    left, worst = _left_exact(layers, exact_layers, data is not None)
    is_plain = data is None and not any(why.startswith("exact_layers") for why in left.values())
    loaded = [module for module in layers.values() if getattr(module, IS_LOADED, False)]
    keeps_what_was_loaded = bool(loaded) and is_plain and settings == _DEFAULTS
    may_change = loaded if keeps_what_was_loaded or (is_plain and not any(map(attending.fit_of, loaded))) else []
    if any(settings_of(module) and module not in may_change for module in layers.values()):
        raise ValueError("this model is already linearized; call heedful.restore first")
    record = getattr(next(iter(layers.values())).config, RECORD, None)  # of a checkpoint loaded before heedful's import
    if is_plain and settings == _DEFAULTS and record and "layers" not in record:
        settings = record
    settings, modules = (
        _checked(settings, layers.values(), data is not None),
        [x for x in layers.values() if x not in left],
    )

    with all_or_nothing() as changes:
        for module in loaded:
            changes.set(module, module, IS_LOADED, False)
        if keeps_what_was_loaded:
            return
        outcomes = (
            _fits(model, modules, settings, data, worst)
            if data is not None and modules
            else dict.fromkeys(modules, (settings,))
        )
        _unshare_configs(owners := _owners(model))
        for module, outcome in (outcomes | left).items():
            if isinstance(outcome, str):
                changes.set(module, module, WHY_EXACT, outcome)
            elif settings_of(module) != outcome[0]:
                linearize_layer(changes, module, *outcome)
        for owner in owners:
            if record := record_of(owner):
                set_record(changes, owner, record)
        give_masks_as_structure(changes, model, filter(settings_of, layers.values()))


def note_on(module: Any) -> str | None:
    """For the report."""
    if (settings := settings_of(module)) is None:
        return f"linearize left it exact, because {why}" if (why := vars(module).get(WHY_EXACT)) else None
    start = f"its attention is approximate beyond a window of {module.favor_window}"
    if not (fit := settings.get("fit")):
        return f"{start}: FAVOR+ that was not fitted, whose error is unmeasured"
    samples = "samples that were not fitted" if fit["is_held_out"] else "its fitted data, as there was no other"
    return f"{start}; fitted at up to {fit['length']:,} tokens, its error was {fit['error']:.1%} on {samples}"
