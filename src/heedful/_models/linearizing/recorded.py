"""A linearized attention in a layer that is being recorded.

The kernel takes a fitted decoder's, unless it has a bias, a softcap or sinks. For any other, the launch stops, and
`attending` computes it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch.memory import TENSORS
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._models.linearizing import attending, caches, fitted
from heedful._models.recording import attention
from heedful._models.recording.arguments import Arguments
from heedful._models.recording.lengths import THREAD, Unrecordable
from heedful._models.recording.sides import Misfit, Scope, Side, leaves, mapped
from heedful._models.recording.symbols import Symbol, is_readable
from heedful._models.running.slots import Filled, Need, Slot
from heedful._ops.transformer.spec import FIRST_KEYS, Far, FeatureMaps
from heedful.hf._takes import PACKING_KEYWORDS, keywords_refusal, sinks_in


def _between_launches(module: Any, mask: Any, scaling: Any, keywords: dict[str, Any]) -> Side:
    """A function of q, k and v."""
    recorder, (cache, tables) = THREAD.recorder, keywords.get(attending.CONTEXT, (None, None))
    part, find = recorder.parts.index(module), None if cache is None else cache.find
    given = mask, tables, keywords.get("position_bias"), keywords.get("softcap"), sinks_in(keywords)
    symbols = mapped(recorder.symbol_for, given)
    if any(type(x) is Symbol and x.side is None for x in leaves(symbols)):
        raise Unrecordable("has a mask, bias or rotation that depends on its input")
    sides = mapped(lambda x: x.side if type(x) is Symbol else x, symbols)

    def bound(scope: Scope) -> Callable[..., Tensor]:
        own, cache = scope.parts[part], find and find(scope.arguments)
        mask, tables, bias, softcap, sinks = mapped(lambda x: scope.value(x) if type(x) is Side else x, sides)
        keywords = {attending.CONTEXT: (cache, tables), "position_bias": bias, "softcap": softcap, "sinks": sinks}

        def attend(*rows: Tensor) -> Tensor:
            out = attending.attend(own, [x.transpose(1, 2) for x in rows], mask, 0.0, scaling, keywords)
            if cache is not None:
                caches.layer_in(cache, own.layer_idx).advance(out.shape[1])
            return out

        return attend

    return Side(bound)


def _reserve(find: Callable[..., Any], index: int, shapes: list[Any], arguments: Arguments, need: Need) -> Slot:
    layer, shapes = caches.layer_in(find(arguments.leaves), index), [(arguments.batch, *shape) for shape in shapes]
    if layer.past is None:
        layer.past = fitted.Past(*(torch.zeros(shape, dtype=torch.float32, device="cpu") for shape in shapes))
    for x, shape in zip(layer.past, shapes, strict=True):
        if not is_cpu_memory(x) or (x.shape, x.dtype, x.requires_grad) != (shape, torch.float32, False):
            raise Misfit("its cache holds states of another shape or kind")
    words = *TENSORS.place_of(layer.past.rows), *TENSORS.place_of(layer.past.sums)
    return Slot(words, layer.past, Filled(layer.get_mask_sizes(0)[1], layer.seen, "float32"), layer.advance, id(layer))


def _in_the_kernel(
    module: Any, inputs: Sequence[Any], far: Sequence[Any], mask: Any, scaling: Any, cache: Any
) -> Symbol:
    recorder, window, maps = THREAD.recorder, module.favor_window, attending.maps_of(module)
    (kv_heads, dim, features), heads, value_dim = maps.key_weight.shape, inputs[0].shape[1], inputs[2].shape[3]
    views = [recorder.symbol_for(x).view_of_weight for x in maps]
    if [tuple(x.shape) for x in maps] != list(FeatureMaps.shapes(heads, kv_heads, dim, features)):
        raise Unrecordable("has feature maps that do not fit together")
    if inputs[1].shape[1::2] != (kv_heads, dim) or not all(map(is_readable, views)):
        raise Unrecordable("has feature maps that do not fit its keys")
    shapes = [(kv_heads, FIRST_KEYS + window + 1, 2 * dim + value_dim + 1), (kv_heads, features, value_dim + 1)]
    access = (
        None
        if cache is None
        else attention.CacheAccess(functools.partial(_reserve, cache.find, module.layer_idx, shapes))
    )
    spec = Far(FeatureMaps(*map(recorder.array_for, views)), features, window, bool(far))
    return attention.linearized([*inputs, *far], scaling, mask.side, spec, access)


def attend(
    module: Any, inputs: Sequence[Any], mask: Any, dropout: float, scaling: Any, keywords: dict[str, Any]
) -> Any:
    recorder, fit = THREAD.recorder, attending.fit_of(module)
    cache, tables = keywords.get(attending.CONTEXT, (None, None))
    is_plain = all(x is None for x in (keywords.get("position_bias"), keywords.get("softcap"), sinks_in(keywords)))
    takes_kernel = fit and fit["is_causal"] and is_plain and mask is not None
    far = attending.unturned(inputs, tables, fit["rotary"]) if takes_kernel and fit and fit["rotary"] else []
    recorder.draws |= dropout > 0
    with recorder.paused():
        is_packed = any(keywords.get(name) is not None for name in PACKING_KEYWORDS)
        if (
            is_packed
            or keywords_refusal(None, module, keywords)
            or not (cache is None or hasattr(type(cache), "answer"))
        ):
            raise Unrecordable("has arguments that a linearized layer refuses")
        if takes_kernel:
            out = _in_the_kernel(module, inputs, far, mask, scaling, cache)
        else:
            in_python = _between_launches(module, mask, scaling, keywords)
            out = attention.attend(
                inputs[0], inputs[1], inputs[2], scaling, None, attention.Sight(), in_python=in_python
            )
        return recorder.call(torch.transpose, (out, 1, 2))
