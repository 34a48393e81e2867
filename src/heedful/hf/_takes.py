"""Which of Transformers' attention calls heedful takes. Any other runs the model's own function."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from heedful._core.checks import broadcasts_to
from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.storage import PLAIN_TYPES
from heedful._frameworks.transformers import collected_outputs
from heedful._gpu import devices
from heedful._ops import stand_in
from heedful._ops.attention import attention
from heedful.hf._implementation import code_of
from heedful.hf._keywords import keyword_refusal, keywords_read_by
from heedful.hf._mask import MaskRule

PACKING_KEYWORDS = frozenset({"cu_seq_lens_q", "cu_seq_lens_k"})
# The keywords that heedful obeys in place of "sdpa", and in place of any other attention.
_TAKEN = PACKING_KEYWORDS | {"is_causal", "position_bias", "output_attentions"}
_BEYOND_SDPA = frozenset({"softcap", "s_aux", "sinks"})
_TAKEN_IN_FULL = _TAKEN | _BEYOND_SDPA | {"sliding_window"}
_CHOSEN_KEYS = "indices", "block_indices"  # a model may fold these into its mask under its own names only
_overheard = threading.local()  # `ids`: of the modules whose parent is running, and has hooks on its output
_eager_verdicts: dict[tuple[Any, ...], bool] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _reads(function: Any, name: str) -> bool:
    return name in keywords_read_by(function)


def keywords_refusal(own: str | None, module: Any, keywords: dict[str, Any]) -> str | None:
    def is_read(name: str) -> bool:
        if name in _BEYOND_SDPA or (own is None and name in _CHOSEN_KEYS):
            return True
        return _reads(code_of(module).function(own or "eager"), name)

    return keyword_refusal(keywords, _TAKEN if own == "sdpa" else _TAKEN_IN_FULL, is_read)


def wants_weights(module: Any, keywords: dict[str, Any]) -> bool:
    """The collector alone would not do: it is gone when a checkpoint repeats the call."""
    asked = keywords.get("output_attentions")
    if getattr(getattr(module, "config", None), "output_attentions", False) if asked is None else asked:
        return True
    return any(key.endswith("attentions") for key in collected_outputs())


def sinks_in(keywords: dict[str, Any]) -> Any:
    return keywords.get("sinks") if keywords.get("s_aux") is None else keywords["s_aux"]


def _is_dense(x: Any, like: Tensor) -> bool:
    return type(x) in PLAIN_TYPES and x.layout is torch.strided and not x.is_nested and x.device == like.device


def _shape_refusal(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    if not (
        query.ndim == key.ndim == value.ndim == 4
        and key.shape[:3] == value.shape[:3]
        and query.shape[0] == key.shape[0]
        and query.shape[1] % key.shape[1] == 0
        and query.shape[3] == key.shape[3]
    ):
        return "its queries, keys and values are not shaped as (batch, heads, length, dim) with one batch"
    if not (query.dtype == key.dtype == value.dtype or arrays.is_autocasting(query)):
        return "its queries, keys and values differ in dtype"
    return stand_in.head_refusal(query.shape[3]) or stand_in.head_refusal(value.shape[3])


def _score_refusal(own: str | None, query: Tensor, key: Tensor, mask: Any, keywords: dict[str, Any]) -> str | None:
    """About what changes the scores: the mask, the position bias, the sinks and the softcap."""
    scores, bias, sinks = (*query.shape[:3], key.shape[2]), keywords.get("position_bias"), sinks_in(keywords)
    if isinstance(mask, MaskRule):
        if mask.shape[2:] != scores[2:] or mask.shape[0] not in (1, scores[0]) or mask.device != query.device:
            return "its mask was made for other inputs"
        if own == "sdpa" and bias is not None and mask.has_empty_row():  # "sdpa" then averages the hidden values
            return "a query with a position bias sees no key"
    elif mask is not None:
        if not (_is_dense(mask, query) and broadcasts_to(mask.shape, scores)):
            return "its mask is not a dense tensor that broadcasts to the scores"
        if not (mask.is_floating_point() or (mask.dtype == torch.bool and own != "eager")):  # "eager" adds any mask
            return f"its mask is {arrays.dtype_name(mask)}"
    if bias is not None and not (
        _is_dense(bias, query) and bias.is_floating_point() and broadcasts_to(bias.shape, scores)
    ):
        return "its position bias is not a dense tensor that broadcasts to the scores"
    if sinks is not None and not (_is_dense(sinks, query) and sinks.shape == scores[1:2]):
        return "its sinks are not one number for each head"
    softcap = keywords.get("softcap")
    return None if softcap is None or (isinstance(softcap, (float, int)) and softcap > 0) else "its softcap is unusual"


def _agrees_on_trial(
    eager: Callable[..., Any], module: Any, query: Tensor, key: Tensor, has_mask: bool, keywords: dict[str, Any]
) -> bool:
    """Each model has an eager function of its own. On a few tokens, does this one compute what heedful would?"""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(query.device)

    (heads, _, dim), kv_heads = query.shape[1:], key.shape[1]
    q, k, v = random(1, heads, 4, dim), random(1, kv_heads, 6, dim), random(1, kv_heads, 6, dim)
    mask = random(1, 1, 4, 6) if has_mask else None
    # Small enough to show on so few tokens.
    stand_ins = {"position_bias": random(1, heads, 4, 6), "softcap": 1.0, "sliding_window": 2}
    keywords = keywords | {name: value for name, value in stand_ins.items() if keywords.get(name) is not None}
    terms = [term for term in (mask, keywords.get("position_bias")) if term is not None]
    options = {"scale": keywords["scaling"], "softcap": keywords.get("softcap"), "sinks": sinks_in(keywords)}
    with torch.no_grad(), arrays.exact_arithmetic(q):
        try:
            expected = eager(module, q, k, v, mask, dropout=0.0, **keywords)[0].transpose(1, 2)
        except Exception:  # it needs more of the real call than these inputs have
            return False
        found = attention(q, k, v, bias=sum(terms) if terms else None, **options, backend="reference")
        return found.shape == expected.shape and bool((found - expected).abs().max() <= 5e-3 * expected.abs().max())


def replacement_refusal(own: str, module: nn.Module) -> str | None:
    """Someone has put another function in the place of the model's."""
    code = code_of(module)
    if own == "sdpa":
        is_stock = code.function(own) is sdpa_attention_forward
    else:
        home = getattr(code.function(own), "__globals__", {}).get("__name__")  # `functools.wraps` cannot copy this
        is_stock = not code.uses_interface or home == code.file
    return None if is_stock else f"its {own} attention function has been replaced"


def note_hooks_of_parent(parent: nn.Module, arguments: tuple[Any, ...]) -> None:
    """A pre-hook for a module such as BertAttention, which hands its child's weights on."""
    if not arrays.is_compiling():
        _overheard.ids = [id(child) for child in parent.children()] if stand_in.has_hooks_on_output(parent) else ()


def _eager_refusal(module: Any, query: Tensor, key: Tensor, mask: Any, keywords: dict[str, Any]) -> str | None:
    """Unlike "sdpa", "eager" always returns its weights, and someone may be reading them."""
    code = code_of(module)
    if wants_weights(module, keywords):
        return "its weights were asked for"
    if code.is_wrapped or stand_in.has_hooks_on_output(module) or id(module) in getattr(_overheard, "ids", ()):
        return "a hook or a subclass may read its weights"
    if code.always_returns_weights:
        return "its model always returns its weights"
    if code.hides_requests_for_weights and "output_attentions" not in keywords:
        return 'it does not tell when its weights are wanted; load it with attn_implementation="sdpa" if it has that'
    eager, has_mask = code.function("eager"), mask is not None
    given = [name for name, value in keywords.items() if value is not None]
    flags = keywords["scaling"], keywords.get("is_causal"), getattr(module, "is_causal", None)
    trial = (eager, type(module), query.shape[1], key.shape[1], query.shape[3], has_mask, *flags, *given)
    if trial not in _eager_verdicts:
        if devices.is_capturing(query.device):
            return "its first call was captured in a CUDA graph, where no trial can run"
        _eager_verdicts[trial] = _agrees_on_trial(eager, module, query, key, has_mask, keywords)
    return None if _eager_verdicts[trial] else "its eager function computes something other than softmax attention"


def refusal(
    own: str | None,
    module: Any,
    inputs: tuple[Tensor, Tensor, Tensor],
    mask: Any,
    dropout: Any,
    scaling: Any,
    keywords: dict[str, Any],
) -> str | None:
    """Why heedful does not take this call, or None. `own` is None if the user chose heedful by name."""
    query, key, value = inputs
    if own is not None:
        if own == "eager" and arrays.is_compiling():
            return "it was being compiled"  # a trial cannot run then
        if reason := stand_in.observer_refusal() or replacement_refusal(own, module):
            return reason
    reason = (
        keywords_refusal(own, module, keywords)
        or (stand_in.tensor_refusal(*inputs) if own is not None or 0 in key.shape else None)
        or _shape_refusal(query, key, value)
        or _score_refusal(own, query, key, mask, keywords)
        or stand_in.dropout_refusal(dropout)
        or (None if scaling is None or isinstance(scaling, (float, int)) else "its scale is not a plain number")
    )
    if reason is None and own == "eager":
        return _eager_refusal(module, query, key, mask, {**keywords, "scaling": scaling})
    return reason
