"""Performer attention inside BERT, GPT-2 and T5, with its state as `generate`'s cache."""

import copy
import functools
import importlib
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, EncoderDecoderCache

from heedful._core.checks import check_sizes
from heedful._frameworks.torch.private import tree_map
from heedful._frameworks.transformers import implementation_of, t5_buckets
from heedful._models.config_files import RECORD
from heedful._models.linearizing.near_and_far import Keys, Past, Rule, attend_both_ways, attend_causally
from heedful._models.patches import Changes, all_or_nothing, original_class, patches_of
from heedful._models.recording.lengths import THREAD, is_recording
from heedful._models.recording.sides import Scope, Side
from heedful._models.recording.watch import followed
from heedful._models.transformers.models import set_implementation
from heedful._models.transformers.stock import is_pretrained
from heedful._ops.linear import random_projection
from heedful.hf._implementation import NAME
from heedful.hf._mask import MaskRule

_HEAD_SIZES = {
    "BertSelfAttention": "attention_head_size",
    "GPT2Attention": "head_dim",
    "T5Attention": "key_value_proj_dim",
}
_DEFAULTS = {"num_features": 256, "window": None, "seed": 0}
IS_LOADED = "favor_is_loaded"  # on a layer that its config made linear, until `linearize` is called on it
Settings = dict[str, Any]  # the arguments of `linearize`


class RecurrentLayer(CacheLayerMixin):  # type: ignore[misc]
    """A cache layer whose size is fixed. `update` only counts: the attention itself advances `past`."""

    is_sliding = False

    def __init__(self) -> None:
        super().__init__()
        self.past: Past | None = None
        self.seen = 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.seen += key_states.shape[-2]
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length, self.seen

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.past, self.seen = None, 0

    def _map(self, function: Callable[[Tensor], Tensor]) -> None:
        self.past = self.past and tree_map(function, self.past)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map(lambda x: x[beam_idx.to(x.device)])

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda x: x.repeat_interleave(repeats, 0))

    def crop(self, max_length: int) -> None:
        raise ValueError("a linearized model's cache cannot take tokens back; generate without an assistant")


def _cache_layer(cache: Any, index: int) -> RecurrentLayer:
    layers = (cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache).layers
    layers.extend(DynamicLayer() for _ in range(len(layers), index + 1))
    if type(layers[index]) is DynamicLayer and layers[index].get_seq_length() == 0:
        layers[index] = RecurrentLayer()
    if not isinstance(layers[index], RecurrentLayer):
        raise ValueError(f"a linearized model needs its own cache or an empty dynamic one, got a {layers[index]}")
    return layers[index]


def _real_keys(mask: Any, k: Tensor) -> Tensor:
    options = mask.options() if isinstance(mask, MaskRule) else {}
    if mask is not None and options.get("window") not in ((None, None), (None, 0)):
        raise ValueError("a linearized model takes only a padding mask of shape (batch, length); pass that")
    real = options.get("key_mask")
    return k.new_ones(k.shape[:2], dtype=torch.bool) if real is None else real[:, -k.shape[1] :] != 0


def _attend(module: Any, cache: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
    rule, keys = Rule(module.favor_projection, module.favor_window, **options), Keys(k, v, _real_keys(mask, k))
    if not (mask.options()["window"] == (None, 0) if mask is not None else getattr(module, "is_causal", False)):
        return attend_both_ways(rule, q, keys)
    out, past = attend_causally(rule, q, keys, cache and cache.past)
    if cache is not None:
        cache.past = past
    return out


def _t5_buckets(module: Any, reach: int, device: Any) -> Tensor:
    """For the keys from `reach` before a query to `reach` after it."""
    return t5_buckets(module, torch.arange(-reach, reach + 1, device=device))


def _least_window(module: Any) -> int:
    """Beyond it, the position bias is constant on each side."""
    if original_class(module).__name__ != "T5Attention":
        return 0
    reach = module.relative_attention_max_distance + module.relative_attention_num_buckets
    buckets, offsets = _t5_buckets(module, reach, "cpu"), torch.arange(-reach, reach + 1, device="cpu")
    return int(offsets[buckets != torch.where(offsets < 0, buckets[0], buckets[-1])].abs().max())


def _position_bias(module: Any, given: Tensor | None) -> Tensor | None:
    """T5's stack hands the first layer's bias on to the others, and takes this table just as well."""
    if given is not None or original_class(module).__name__ != "T5Attention":
        return given
    table = module.relative_attention_bias
    return table(_t5_buckets(module, module.favor_window + 1, table.weight.device)).T


def _between_launches(module: Any, cache: Any) -> Side:
    """For a fused layer, whose launch stops for this function of q, k and v."""
    part, find = THREAD.recorder.parts.index(module), None if cache is None else cache.find

    def attend(scope: Scope, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        own = scope.parts[part]
        layer = find and _cache_layer(find(scope.arguments), own.layer_idx)
        out = _attend(own, layer, q, k, v, **options)
        if layer is not None:
            layer.seen += k.shape[1]
        return out

    return Side(lambda scope: functools.partial(attend, scope))


def linear_attention(base: Any) -> dict[str, Any]:
    importlib.import_module(
        "heedful._models.linearizing.checkpoints"
    )  # so that an unpickled model is saved rightly too
    names = list(inspect.signature(base.forward).parameters)[1:]

    @functools.wraps(base.forward)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        if implementation_of(module.config) != "heedful":
            raise ValueError('a linearized model needs attn_implementation="heedful"; to undo it, call heedful.restore')
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        cache_name = "past_key_values" if arguments.get("cache") is None else "cache"
        cache = arguments.get(cache_name)
        if (bias := _position_bias(module, arguments.get("position_bias"))) is not None:
            arguments["position_bias"] = bias
        if is_recording():
            THREAD.recorder.watch.reads.names.add("weight")
            arguments.pop(cache_name, None)
            return followed(base.forward, module, **arguments, heedful_attend=_between_launches(module, cache))
        layer = None if cache is None else _cache_layer(cache, module.layer_idx)
        return base.forward(module, **arguments, heedful_attend=functools.partial(_attend, module, layer))

    return {"forward": forward}


def self_attentions(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__ in _HEAD_SIZES
        and original_class(module).__module__.startswith("transformers.")
        and not (name.endswith("EncDecAttention") or getattr(module, "is_cross_attention", False))
    }


def settings_of(module: Any) -> Settings | None:
    """None unless it is linearized. In a pickle of heedful 0.1.0, only its config has them."""
    if "linearized" not in patches_of(module):
        return None
    return vars(module).get("favor_settings") or getattr(module.config, RECORD, _DEFAULTS)


def projection_for(module: Any, settings: Settings) -> Tensor:
    """The same for a layer whatever is loaded around it, as when T5's encoder is loaded alone."""
    is_decoder = getattr(module, "is_decoder", False) or getattr(module, "is_causal", False)
    seed = (settings["seed"] << 16) + 2 * (module.layer_idx or 0) + bool(is_decoder)
    size = getattr(module, _HEAD_SIZES[type(module).__name__])
    return torch.from_numpy(random_projection(settings["num_features"], size, seed=seed))


def linearize_layer(changes: Changes, module: Any, settings: Settings) -> None:
    window = _least_window(module) if settings["window"] is None else settings["window"]
    projection = projection_for(module, settings).to(next(module.parameters()).device)
    changes.add_buffer(module, "favor_projection", projection)
    changes.set(module, module, "favor_window", window)
    changes.set(module, module, "favor_settings", settings)
    changes.patch(module, "linearized")


def set_record(changes: Changes, model: Any, record: dict[str, Any]) -> None:
    vars(model.config).pop(RECORD, None)  # so that `restore` leaves none behind
    changes.set(model, model.config, RECORD, record)


def _owners(model: nn.Module) -> list[Any]:
    """The Transformers models in it that hold such layers. They make the masks."""
    return [part for part in model.modules() if is_pretrained(part) and self_attentions(part)]


def give_masks_as_structure(changes: Changes, model: nn.Module) -> None:
    """Select heedful for the linearized layers and the models around them, which may hold copies of one config."""
    for owner in _owners(model):
        if any(map(settings_of, self_attentions(owner).values())):
            set_implementation(changes, owner, NAME)
    for module in filter(settings_of, self_attentions(model).values()):
        set_implementation(changes, module, NAME)


def _unshare_configs(owners: list[Any]) -> None:
    """Another model may have been built from the same config. `restore` keeps the copies, and later edits with them."""
    copies: dict[int, Any] = {}
    for part in {part: None for owner in owners for part in owner.modules() if "config" in vars(part)}:
        part.config = copy.deepcopy(part.config, copies)


def _checked(settings: Settings, modules: list[Any]) -> Settings:
    num_features, window, seed = (settings[name] for name in _DEFAULTS)
    check_sizes(num_features=num_features)
    least = max(map(_least_window, modules))
    if window is not None and (isinstance(window, bool) or not isinstance(window, numbers.Integral) or window < least):
        reason = "; its position bias varies up to that distance" if least else ""
        raise ValueError(
            f"window must be None or an integer of at least {least} for this model, got {window!r}{reason}"
        )
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer, got {seed!r}")
    return {name: None if value is None else int(value) for name, value in settings.items()}  # a config is JSON


def linearize(model: nn.Module, num_features: int, window: int | None, seed: int) -> None:
    modules = list(self_attentions(model).values())
    if not modules:
        raise ValueError(
            f"linearize knows BERT, GPT-2 and T5, and found none of their layers in {type(model).__name__}"
        )
    loaded = [module for module in modules if getattr(module, IS_LOADED, False)]
    if any(settings_of(module) and module not in loaded for module in modules):
        raise ValueError("this model is already linearized; call heedful.restore first")
    settings: Settings = {"num_features": num_features, "window": window, "seed": seed}
    keeps_what_was_loaded = bool(loaded) and settings == _DEFAULTS
    record = getattr(modules[0].config, RECORD, None)  # of a checkpoint that was loaded before heedful was imported
    if settings == _DEFAULTS and record and "layers" not in record:
        settings = record
    settings = _checked(settings, modules)

    with all_or_nothing() as changes:
        for module in loaded:
            changes.set(module, module, IS_LOADED, False)
        if keeps_what_was_loaded:
            return
        _unshare_configs(owners := _owners(model))
        for owner in owners:
            set_record(changes, owner, settings)
        for module in modules:
            if settings_of(module) != settings:
                linearize_layer(changes, module, settings)
        give_masks_as_structure(changes, model)
