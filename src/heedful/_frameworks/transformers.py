"""All that heedful takes from Transformers' private API. A test names whichever of these a new release lacks.

Importing this does not import Transformers.
"""

import copy
import functools
import inspect
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

IMPLEMENTATION_PROPERTY = "_attn_implementation"
IMPLEMENTATION = "_attn_implementation_internal"  # in a config; the property would set it in sub-configs too
# What continuous batching hands down to every layer, beside the boundaries. Only its cache reads them.
BATCHING_KEYWORDS = frozenset({"read_index", "write_index", "logits_indices", "logits_processor_args"})
_UPDATE_PARAMETERS = "self", "key_states", "value_states", "layer_idx", "kwargs"
Sides = tuple[int | None, int | None]


def implementation_of(config: Any) -> Any:
    """The name of its attention; None for anything but a config."""
    return getattr(config, IMPLEMENTATION_PROPERTY, None)


def with_implementation(config: Any, name: str) -> Any:
    """A copy of the config."""
    twin = copy.copy(config)
    setattr(twin, IMPLEMENTATION, name)
    return twin


def uses_attention_interface(model: Any) -> bool:
    return model._can_set_attn_implementation()


def supports_sdpa(model_class: Any) -> bool:
    return model_class._supports_sdpa


def has_model_for(auto_class: Any, config: Any) -> bool:
    return type(config) in auto_class._model_mapping


def t5_buckets(attention: Any, offsets: torch.Tensor) -> torch.Tensor:
    sizes = attention.relative_attention_num_buckets, attention.relative_attention_max_distance
    return attention._relative_position_bucket(offsets, not attention.is_decoder, *sizes)


def is_collecting_hook(hook: Any) -> bool:
    """Transformers leaves these on for good. `collected_outputs` tells whether they are collecting anything."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def collected_outputs() -> Any:
    """The names of those that the running model was asked for, such as "hidden_states"."""
    from transformers.utils import output_capturing

    return output_capturing._active_collector.get() or ()


def is_generating() -> bool:
    """This thread is inside `generate`."""
    from transformers import GenerationMixin

    code = inspect.unwrap(GenerationMixin.generate).__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


@functools.cache
def _mask_codes() -> tuple[CodeType, CodeType, CodeType]:
    from transformers import masking_utils as masks

    functions = masks.and_masks(), masks.sliding_window_overlay(1), masks.sliding_window_bidirectional_overlay(1)
    return functions[0].__code__, functions[1].__code__, functions[2].__code__


def window_of(mask_function: Any) -> Sides | None:
    """The (left, right) that one of Transformers' mask functions keeps, or None if it is not just a window.

    This reads closures, because the public interface cannot tell: its `local_size` is the same for a window and for
    chunks, and says nothing of the packed sequences that may have been folded into the function.
    """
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
    """Of a release whose cache is updated before the attention is called, and not by it."""
    return "read_index" in keywords and keywords.get("cache") is None


def wrap_continuous_batching(update: Callable[..., Any], choose_attention: Callable[..., None]) -> None:
    """Continuous batching has no registry, so wrap two of its methods. Each wrapper gets the original first.

    In a release where they are not as expected, nothing changes.
    """
    try:
        from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache
        from transformers.generation.continuous_batching.cache_allocators import full_attention  # noqa: F401
    except ImportError:
        return
    stock_update = getattr(PagedAttentionCache, "update", None)
    stock_choice = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if not (stock_update and stock_choice) or tuple(inspect.signature(stock_update).parameters) != _UPDATE_PARAMETERS:
        return

    @functools.wraps(stock_update)
    def wrapped_update(self: Any, key_states: Any, value_states: Any, layer_idx: int, kwargs: dict[str, Any]) -> Any:
        return update(stock_update, self, key_states, value_states, layer_idx, kwargs)

    @functools.wraps(stock_choice)
    def wrapped_choice(*arguments: Any, **options: Any) -> None:
        choose_attention(stock_choice, *arguments, **options)

    PagedAttentionCache.update = wrapped_update
    ContinuousBatchingManager.switch_to_cb_friendly_attn = wrapped_choice


def is_known_batch(cache: Any, keywords: dict[str, Any]) -> bool:
    """The cache and the keywords of its `update` are those that the functions below can read."""
    has_indices = keywords.keys() >= {"read_index", "cu_seq_lens_q"} and keywords.get("block_table") is None
    return has_indices and hasattr(cache, "layer_to_allocator")


def pages_to_read(cache: Any, layer: int, keywords: dict[str, Any]) -> tuple[torch.Tensor, ...] | None:
    """The layer's key and value pages, and the rows that the batch reads; each request's start at a page's first.

    None if it reads none, or if the layer keeps anything but all its keys in order, as a sliding window's does.
    """
    from transformers.generation.continuous_batching.cache_allocators.full_attention import FullAttentionCacheAllocator

    allocator = cache.layer_to_allocator[layer]
    if type(allocator) is not FullAttentionCacheAllocator:
        return None
    rows = keywords["read_index"][allocator.index]
    return (*allocator.get_cache_for_block_table(layer), rows) if len(rows) else None


def store_only(
    stock_update: Callable[..., Any], cache: Any, key: Any, value: Any, layer: int, keywords: dict[str, Any]
) -> None:
    """With no rows to read, the cache gathers none."""
    rows = keywords["read_index"]
    keywords["read_index"] = [each[:0] for each in rows]
    stock_update(cache, key, value, layer, keywords)
    keywords["read_index"] = rows


def cached_window(cache: Any, layer: int) -> int | None:
    """How many keys a query of this layer sees, its own included; None for all."""
    return getattr(cache.layer_to_allocator[layer], "sliding_window", None)


@functools.cache
def _function_of_class(kind: Any) -> Any:
    return inspect.getclosurevars(kind.forward).nonlocals.get("func") if kind.__name__ == "Func" else None


def function_behind(value: Any) -> Any:
    """With the `kernels` package installed, a model's replaceable function is a module around it."""
    kind: Any = type(value)
    return (issubclass(kind, torch.nn.Module) and _function_of_class(kind)) or value
