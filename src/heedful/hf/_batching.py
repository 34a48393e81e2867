"""Continuous batching, as in `generate_batch`: requests laid end to end, whose past lies in a paged cache.

A layer first asks the cache for a copy of all the batch's keys, and then attends under a dense mask. For a model on
heedful the cache only stores the new keys, and attention reads the pages in place.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks import transformers as private
from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.private import tree_map_only
from heedful._ops import stand_in
from heedful._ops.attention import varlen_attention
from heedful._ops.paged import paged_attention
from heedful.hf._batch_masks import Batch, BatchMask
from heedful.hf._implementation import NAME, stood_in_for
from heedful.hf._pages import LayerPages, coded_pages_of, pages_of
from heedful.hf._takes import refusal, sinks_in, wants_weights

_BATCH = "heedful_batch"  # the keyword under which the cache describes the batch to the attention
_checked = threading.local()  # `masks`: by window, the last mask that was found to be the usual one, and its batch


class CachedRows(Tensor):
    """The batch's keys or values, still in their pages. Any use of it as a tensor gathers them, as the cache would."""

    new_rows: Tensor
    layer: LayerPages
    pages: Tensor
    rows: Tensor  # which of the pages' rows, counted through all of them

    @functools.cached_property
    def gathered(self) -> Tensor:
        return self.pages.flatten(0, 1).index_select(0, self.rows).transpose(0, 1)[None]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda rows: rows.gathered, (args, kwargs or {}))
        return function(*args, **kwargs)


def _cached_rows(new_rows: Tensor, layer: LayerPages, part: int, rows: Tensor) -> CachedRows:
    cached: Any = new_rows.as_subclass(CachedRows)
    cached.new_rows, cached.layer, cached.pages, cached.rows = new_rows, layer, layer.floats[part], rows
    return cached


def _runs_eagerly_on_cpu(rows: Tensor) -> bool:
    """Elsewhere the batch may be captured as a graph, which could not look at its lengths."""
    return not arrays.is_compiling() and rows.is_cpu and not rows.requires_grad and not stand_in.observer_refusal()


def _left_in_pages(
    stock: Callable[..., Any], cache: Any, key: Tensor, value: Tensor, layer: int, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor] | None:
    """Store the new keys and values, and copy none out. None unless the layer keeps all its keys in order."""
    pages = pages_of(cache, layer)
    if pages is None or pages.window is not None or not len(rows := private.batch_of(pages.allocator, keywords)[2]):
        return None
    private.store_only(stock, cache, key, value, layer, keywords)
    return _cached_rows(key, pages, 0, rows), _cached_rows(value, pages, 1, rows)


def update(
    stock: Callable[..., Any],
    cache: Any,
    key_states: Tensor,
    value_states: Tensor,
    layer_idx: int,
    kwargs: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """In place of the cache's own `update`, whose parameters these are. It changes the keywords too."""
    key, value, layer, keywords = key_states, value_states, layer_idx, kwargs
    if not (private.is_known_batch(cache, keywords) and private.has_known_rule(cache, layer)):
        return stock(cache, key, value, layer, keywords)
    is_eager = private.implementation_of(cache.config) == NAME and _runs_eagerly_on_cpu(key)
    if (pages := coded_pages_of(cache, layer)) is not None:
        key, value = pages.through_int8(key, value, keywords)
        private.narrow_to_layer(pages.allocator, keywords)
    elif is_eager:
        key, value = _left_in_pages(stock, cache, key, value, layer, keywords) or stock(
            cache, key, value, layer, keywords
        )
    else:
        key, value = stock(cache, key, value, layer, keywords)
    if is_eager or (private.implementation_of(cache.config) == NAME and not stood_in_for(cache.config)):
        window = private.window_of_type(cache, cache.layer_to_allocator[layer].layer_type)
        keywords[_BATCH] = Batch(keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"], window)
    return key, value


def _is_usual(mask: Tensor, batch: Batch, query: Tensor, keys: int) -> bool:
    """A model may have added to the mask on its way. Layers share one, so it is compared once for each batch."""
    known, bounds = vars(_checked).setdefault("masks", {}), (batch.q_bounds.tolist(), batch.k_bounds.tolist())
    if batch.window in known and known[batch.window][0]() is mask and known[batch.window][1] == bounds:
        return True
    if not (mask.is_floating_point() and torch.equal(mask, batch.mask(query.shape[2], keys, mask.dtype))):
        return False
    known[batch.window] = weakref.ref(mask), bounds
    return True


def _in_pages(q: Tensor, key: CachedRows, value: CachedRows, batch: Batch, options: dict[str, Any]) -> Tensor:
    cache = key.pages, value.pages, key.layer.table(batch.k_bounds, key.rows), batch.k_bounds.diff()
    if batch.q_bounds.tolist() == list(range(len(q) + 1)):  # one token for each request
        return paged_attention(q[:, None], *cache, **options)[:, 0]
    return paged_attention(q, *cache, cu_seqlens_q=batch.q_bounds, **options)


def _attend(
    batch: Batch, own: str | None, module: Any, inputs: tuple[Any, Any, Any], mask: Any, keywords: dict[str, Any]
) -> Tensor | None:
    """None if heedful does not take the call."""
    query, key, value = inputs
    if not _runs_eagerly_on_cpu(query):
        return None
    is_paged = type(key) is CachedRows and type(value) is CachedRows
    k, v = ((x.new_rows if is_paged else x.gathered) if type(x) is CachedRows else x for x in (key, value))
    rest = {name: x for name, x in keywords.items() if name not in private.BATCHING_KEYWORDS}
    dropout, scaling = rest.pop("dropout"), rest.pop("scaling")
    if dropout or wants_weights(module, rest) or rest.get("position_bias") is not None or arrays.is_autocasting(query):
        return None
    if refusal(own, module, (query, k, v), None, dropout, scaling, rest) or len(query) != 1:
        return None
    keys = len(key.rows) if is_paged else k.shape[2]
    if batch.q_bounds[-1] > query.shape[2] or batch.k_bounds[-1] > keys:
        return None
    if isinstance(mask, BatchMask) and (
        mask.batch_window() != batch.window or mask.batch.q_bounds is not batch.q_bounds
    ):
        mask = mask.dense()
    if not (
        _is_usual(mask, batch, query, keys) if type(mask) is Tensor else own is None or isinstance(mask, BatchMask)
    ):
        return None

    q = query[0].transpose(0, 1)
    options = {"window": batch.window, "scale": scaling, "softcap": rest.get("softcap"), "sinks": sinks_in(rest)}
    if is_paged:
        return _in_pages(q, key, value, batch, options)[None]
    k, v = k[0].transpose(0, 1), v[0].transpose(0, 1)
    return varlen_attention(q, k, v, batch.q_bounds, batch.k_bounds, **options)[None]


def attend(
    own: str | None,
    module: Any,
    inputs: tuple[Tensor, Tensor, Tensor],
    mask: Any,
    keywords: dict[str, Any],
    by_own_code: Callable[..., Any],
) -> tuple[Tensor, Tensor | None]:
    """`keywords` include the dropout and the scaling."""
    if _BATCH not in keywords and private.is_wrapped_cache_class(
        type(keywords.get("cache"))
    ):  # the layer has left this to us
        key, value = keywords.pop("cache").update(*inputs[1:], module.layer_idx, keywords)
        inputs = inputs[0], key, value
    batch = keywords.pop(_BATCH, None)
    if own is None and batch is None:
        raise ValueError(
            f"heedful cannot serve {type(module).__name__} in continuous batching, since it does not attend to a cache "
            "of its own keys in a way that heedful knows; load the model without attn_implementation, and call "
            "heedful.accelerate on it"
        )
    out = None if batch is None else _attend(batch, own, module, inputs, mask, keywords)
    stand_in.note_call(module, "heedful does not take this call of continuous batching" if out is None else None)
    if out is not None:
        return out, None
    query, key, value = (x.gathered if type(x) is CachedRows else x for x in inputs)
    if own is None and type(mask) not in (Tensor, BatchMask):
        mask = batch.mask(query.shape[2], key.shape[2], query.dtype)
    return by_own_code(own, module, (query, key, value), mask, keywords)
