"""All that heedful takes from Transformers' private API. A test names whichever of these a new release lacks.

Importing this imports neither Transformers nor PyTorch.
"""

import copy
import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

IMPLEMENTATION_PROPERTY = "_attn_implementation"
IMPLEMENTATION = "_attn_implementation_internal"  # in a config; the property would set it in sub-configs too
# What continuous batching hands down to every layer, beside the boundaries. Only its cache reads them.
BATCHING_KEYWORDS = frozenset({"read_index", "write_index", "logits_indices", "logits_processor_args"})
# With those, all that describes a batch, and so changes at every step
BATCH_KEYWORDS = BATCHING_KEYWORDS | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "block_table"}
CONVERSIONS = "_weight_conversions"  # in a model: those that loading applied, which saving reverses
# What the experts interface reads, beside the weights
EXPERTS_NAMES = "_experts_implementation_internal", "_local_mapping", "_global_mapping", "_apply_gate", "act_fn"
_CONFIG_READER = "_dict_from_json_file"
_UPDATE_PARAMETERS = "self", "key_states", "value_states", "layer_idx", "kwargs"
Sides = tuple[int | None, int | None]

_OLDEST_RELEASE = 5, 17
# Without any of these, heedful leaves Transformers' attention and layers alone.
NEEDED_NAMES = {
    "": ("AttentionInterface", "AttentionMaskInterface"),
    ".cache_utils": (
        *("CacheLayerMixin", "DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer"),
        *("DynamicCache", "EncoderDecoderCache", "StaticCache"),
    ),
    ".configuration_utils": (f"PreTrainedConfig.{IMPLEMENTATION_PROPERTY}",),
    ".integrations.sdpa_attention": ("sdpa_attention_forward",),
    ".masking_utils": (
        *("ALL_MASK_ATTENTION_FUNCTIONS", "sdpa_mask", "eager_mask", "prepare_padding_mask"),
        *("causal_mask_function", "bidirectional_mask_function"),
    ),
    ".modeling_utils": ("ALL_ATTENTION_FUNCTIONS.get_interface", "PreTrainedModel._supports_sdpa"),
    ".utils.output_capturing": ("_active_collector",),
}


def _find(module: str, name: str) -> Any:
    """In `transformers` or a module of it, such as ".cache_utils"; None if this release has no such thing."""
    try:
        return pkgutil.resolve_name(f"transformers{module}:{name}")
    except (ImportError, AttributeError):
        return None


def release_refusal() -> str | None:
    """Why heedful cannot serve the attention and the layers of the Transformers that is installed, or None."""
    import transformers

    release = transformers.__version__
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_RELEASE:
        return f"heedful needs Transformers {'.'.join(map(str, _OLDEST_RELEASE))} or later, and this is {release}"
    lacking = [name for module, names in NEEDED_NAMES.items() for name in names if _find(module, name) is None]
    if not lacking and not _keeps_implementation_as_known(transformers.PreTrainedConfig):
        lacking = [IMPLEMENTATION]
    return f"heedful needs `{lacking[0]}`, which Transformers {release} lacks" if lacking else None


@functools.cache
def _keeps_implementation_as_known(config_class: Any) -> bool:
    return implementation_of(with_implementation(config_class(), "heedful")) == "heedful"


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """For a method that Transformers offers no way to extend. The wrapper gets the original first."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(stock, *arguments, **options)

    setattr(owner, name, wrapped)


def filter_config_files(configuration_utils: Any, change: Callable[[Any], Any]) -> None:
    """Every config that is read from a file passes through `change`, as parsed JSON."""
    names = vars(configuration_utils)
    kind = names.get("PreTrainedConfig") or names.get("PretrainedConfig")  # the latter before release 5
    stock = vars(kind).get(_CONFIG_READER) if kind else None
    if isinstance(stock, classmethod):
        setattr(kind, _CONFIG_READER, classmethod(lambda *args, **kwargs: change(stock.__func__(*args, **kwargs))))


def implementation_of(config: Any) -> Any:
    """The name of its attention; None for anything but a config."""
    return getattr(config, IMPLEMENTATION_PROPERTY, None)


def with_implementation(config: Any, name: str) -> Any:
    """A copy of the config."""
    twin = copy.copy(config)
    setattr(twin, IMPLEMENTATION, name)
    return twin


def uses_attention_interface(model: Any) -> bool:
    return hasattr(model, "_can_set_attn_implementation") and model._can_set_attn_implementation()


def supports_sdpa(model_class: Any) -> bool:
    return model_class._supports_sdpa


def has_model_for(auto_class: Any, config: Any) -> bool:
    return hasattr(auto_class, "_model_mapping") and type(config) in auto_class._model_mapping


def shares_keys(attention: Any) -> bool:
    """With another layer, as some of Gemma's do."""
    return any(getattr(attention, name, False) for name in ("is_kv_shared_layer", "store_full_length_kv"))


def has_t5_buckets(attention: Any) -> bool:
    """And takes its bias as T5's does."""
    is_alike = hasattr(attention, "_relative_position_bucket") and hasattr(attention, "relative_attention_max_distance")
    return is_alike and type(attention).__name__ in ("T5Attention", "MT5Attention")


def t5_buckets(attention: Any, offsets: "Tensor") -> "Tensor":
    sizes = attention.relative_attention_num_buckets, attention.relative_attention_max_distance
    return attention._relative_position_bucket(offsets, not attention.is_decoder, *sizes)


def is_collecting_hook(hook: Any) -> bool:
    """Transformers leaves these on for good. `collected_outputs` tells whether they are collecting anything."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def is_idle_hook(frame: FrameType) -> bool:
    """It is that of such a hook, which is not collecting anything."""
    return frame.f_code.co_name == "output_capturing_hook" and frame.f_locals.get("key", "") not in (
        "",
        *collected_outputs(),
    )


def calls_experts_interface(kind: Any) -> bool:
    return any("_apply_gate" in vars(base) for base in kind.__mro__)


def experts_gate(module: Any) -> Any:
    return module._apply_gate


def experts_norm(module: Any) -> Any:
    return module._apply_post_expert_norm


def experts_functions(module: Any, forward: Any) -> list[Any]:
    """Those that a call of this `forward` may run. None, unless it hands the whole call to the experts interface."""
    is_dispatching = getattr(forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe"
    interface = inspect.getclosurevars(forward).nonlocals.get("experts_interface") if is_dispatching else None
    if interface is None or getattr(module, "_is_expert_parallel", False):
        return []
    chosen = interface.get(module.config._experts_implementation)
    return [forward, chosen] if chosen else [forward, module._apply_gate]


def is_key_sharing_dict(kind: type) -> bool:
    return kind.__name__ == "KVSharingDict"


def collected_outputs() -> Any:
    """The names of those that the running model was asked for, such as "hidden_states"."""
    output_capturing = sys.modules.get("transformers.utils.output_capturing")
    return (hasattr(output_capturing, "_active_collector") and output_capturing._active_collector.get()) or ()  # type: ignore[union-attr]


@functools.cache
def _mask_codes() -> tuple[CodeType, ...]:
    """Of the functions that join masks, look back, and look both ways; none in a release that lacks one."""
    names = "and_masks", "sliding_window_overlay", "sliding_window_bidirectional_overlay"
    join, *windows = makers = [_find(".masking_utils", name) for name in names]
    return (join().__code__, *(window(1).__code__ for window in windows)) if all(makers) else ()


def window_of(mask_function: Any) -> Sides | None:
    """The (left, right) that one of Transformers' mask functions keeps, or None if it is not just a window.

    This reads closures, because the public interface cannot tell: its `local_size` is the same for a window and for
    chunks, and says nothing of the packed sequences that may have been folded into the function.
    """
    import torch
    from transformers import masking_utils

    if mask_function is masking_utils.causal_mask_function:
        return None, 0
    if mask_function is masking_utils.bidirectional_mask_function:
        return None, None
    if torch.compiler.is_compiling() or getattr(mask_function, "__code__", None) not in _mask_codes():
        return None
    (both, look_back, _), code = _mask_codes(), mask_function.__code__
    captured = mask_function.__closure__[0].cell_contents
    if code is not both:
        if not isinstance(captured, int) or captured < 1:
            return None
        return (captured - 1, None) if code is look_back else (captured, captured)
    windows = [window for window in map(window_of, captured) if window is not None]
    if len(windows) < len(captured):
        return None
    left, right = (min((size for w in windows if (size := w[side]) is not None), default=None) for side in (0, 1))
    return left, right


def is_continuous_batch(keywords: dict[str, Any]) -> bool:
    cache = keywords.get("cache")
    return "read_index" in keywords or (cache is not None and "continuous_batching" in type(cache).__module__)


def wrap_continuous_batching(update: Callable[..., Any], setup: Any) -> None:
    """Continuous batching has no registry, so wrap some of its methods.

    In a release where they are not as expected, or whose batches `is_continuous_batch` would miss, nothing changes.
    Transformers then refuses the name "heedful", and runs an accelerated model's own attention.
    """
    home = ".generation.continuous_batching"
    cache, manager = _find(home, "PagedAttentionCache"), _find(home, "ContinuousBatchingManager")
    keywords = getattr(_find(f"{home}.input_outputs", "PagedAttentionArgs"), "__annotations__", {})
    if not (hasattr(cache, "update") and hasattr(manager, "switch_to_cb_friendly_attn")):
        return
    if tuple(inspect.signature(cache.update).parameters) == _UPDATE_PARAMETERS and is_continuous_batch(keywords):
        wrap(cache, "update", update)
        wrap(manager, "switch_to_cb_friendly_attn", setup.choose_attention)
        inputs = _find(f"{home}.input_outputs", "ContinuousBatchingIOs")
        if _allocator_classes() and hasattr(inputs, "get_model_kwargs") and _takes_inputs_as_known(inputs):
            wrap(cache, "__init__", setup.make_cache)
            wrap(inputs, "__init__", setup.make_inputs)
            wrap(inputs, "get_model_kwargs", setup.model_keywords)
            wrap(_find(home, "ContinuousMixin"), "generate_batch", setup.generate_batch)
            wrap(manager, "start", setup.start)
            wrap(manager, "join", _join_promptly)


def _join_promptly(stock: Callable[..., None], manager: Any, *arguments: Any, **options: Any) -> None:
    """An idle loop would sleep a tenth of a second before it saw that it must stop."""
    if hasattr(manager, "_wake_up_loop"):
        manager._wake_up_loop.set()
    stock(manager, *arguments, **options)


def _takes_inputs_as_known(inputs: Any) -> bool:
    return inspect.signature(inputs).parameters.keys() >= {"config", "continuous_batching_config", "device"}


def compiles_batches(config: Any) -> bool:
    return config.varlen_compile_config is not None or config.decode_compile_config is not None


def is_wrapped_cache_class(kind: Any) -> bool:
    """A paged cache whose `update` takes and changes the attention's keywords."""
    return kind.__name__ == "PagedAttentionCache" and hasattr(kind.update, "__wrapped__")


@functools.cache
def _allocator_classes() -> tuple[Any, ...]:
    """Of layers that keep all their keys, and of those that keep a ring; or none."""
    names = {"full_attention": "FullAttentionCacheAllocator", "sliding_attention": "SlidingAttentionCacheAllocator"}
    found = tuple(_find(f".generation.continuous_batching.cache_allocators.{x}", name) for x, name in names.items())
    return found if all(found) else ()


def is_known_batch(cache: Any, keywords: dict[str, Any]) -> bool:
    """The cache and the keywords of its `update` are those that the functions below can read."""
    has_indices = keywords.keys() >= {"read_index", "write_index", "cu_seq_lens_q", "cu_seq_lens_k"}
    return has_indices and keywords.get("block_table") is None and hasattr(cache, "layer_to_allocator")


def page_views(cache: Any, layer: int) -> "tuple[Tensor, Tensor] | None":
    """Its keys and values as (pages, page_size, heads, size), if the rows of a batch count through just those."""
    allocator: Any = getattr(cache, "layer_to_allocator", {}).get(layer)
    if type(allocator) not in _allocator_classes() or not hasattr(allocator, "_kv_page_views"):
        return None
    pages, rows = allocator._kv_page_views[layer], allocator._kv_token_views[layer]
    return (
        pages
        if pages[0].stride()[1:] == rows[0].stride() and pages[0].storage_offset() == rows[0].storage_offset()
        else None
    )


def batch_of(allocator: Any, keywords: dict[str, Any]) -> "tuple[Tensor, ...]":
    """For its layers: the boundaries of the queries and of the keys, and the rows to read and to write.

    If no request has a past, there are none to read. In a ring, a sentinel stands for each new key among them.
    """
    rows = (keywords[name][allocator.index] for name in ("read_index", "write_index"))
    return keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"][allocator.layer_type], *rows


def narrow_to_layer(allocator: Any, keywords: dict[str, Any]) -> None:
    """As the cache's `update` does."""
    keywords.update({name: keywords[name][allocator.layer_type] for name in ("cu_seq_lens_k", "max_length_k")})


def store_only(
    stock_update: Callable[..., Any], cache: Any, key: Any, value: Any, layer: int, keywords: dict[str, Any]
) -> None:
    """With no rows to read, the cache gathers none."""
    rows = keywords["read_index"]
    keywords["read_index"] = [each[:0] for each in rows]
    stock_update(cache, key, value, layer, keywords)
    keywords["read_index"] = rows


def has_known_rule(cache: Any, layer: int) -> bool:
    """A query of this layer sees all earlier keys, or those in `cached_window`."""
    allocator = cache.layer_to_allocator[layer]
    kind = "full_attention" if cached_window(cache, layer) is None else "sliding_attention"
    return getattr(allocator, "layer_type", None) == kind and hasattr(allocator, "index")


def window_of_type(cache: Any, layer_type: str) -> Sides:
    window = getattr(cache.cache_allocators[layer_type], "sliding_window", None)
    return None if window is None else window - 1, 0


def cached_window(cache: Any, layer: int) -> int | None:
    """How many keys a query of this layer sees, its own included; None for all."""
    return getattr(cache.layer_to_allocator[layer], "sliding_window", None)


@functools.cache
def _function_of_class(kind: Any) -> Any:
    import torch

    return inspect.getclosurevars(kind.forward).nonlocals.get("func") if issubclass(kind, torch.nn.Module) else None


def function_behind(value: Any) -> Any:
    """With the `kernels` package installed, a model's replaceable function is a module around it."""
    kind: Any = type(value)
    return (kind.__name__ == "Func" and _function_of_class(kind)) or value


def wrap_sampling(*wrappers: Callable[..., Any]) -> None:
    """What makes the logits processors; and continuous batching's list of them, its top-p and its top-k."""
    batching = ".generation.continuous_batching.cb_logits_processors"
    methods = (
        (".generation.utils", "GenerationMixin", "_get_logits_processor"),
        (batching, "ContinuousBatchingLogitsProcessorList", "__init__"),
        (batching, "ContinuousBatchingLogitsProcessorList", "__call__"),
        (batching, "ContinuousBatchingTopPLogitsWarper", "__call__"),
        (batching, "ContinuousBatchingTopKLogitsWarper", "__call__"),
    )
    for (module, owner, name), wrapper in zip(methods, wrappers, strict=True):
        if _find(module, f"{owner}.{name}"):
            wrap(_find(module, owner), name, wrapper)


def wrap_server(**wrappers: Callable[..., Any]) -> None:
    """Methods of the server's handle on a model, in a release that has them all."""
    engine = _find(".cli.serving.model_manager", "EngineClient")
    if all(hasattr(engine, name) for name in wrappers):
        for name, wrapper in wrappers.items():
            wrap(engine, name, wrapper)


def is_own_function(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers.")


def only_draws_from_scores(config: Any) -> bool:
    """Under this generation config, the processed scores are not returned, and no beam or assistant reads them."""
    is_plain = (config.num_beams or 1) == 1 and not (config.is_assistant or config.prompt_lookup_num_tokens)
    return is_plain and not (config.return_dict_in_generate and config.output_scores)
