"""Patches for PyTorch's own attention modules, and for modules that call its SDPA."""

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from heedful._models.encoder import run_layer
from heedful._models.packing import Packing
from heedful._models.vetting import described, is_plain_input
from heedful._ops.attention import attention
from heedful._ops.sdpa import scaled_dot_product_attention

KEEPS_PADDING = "_heedful_keeps_padding"  # set on the layers whose padded outputs a decoder may read
_SDPA = torch._C._nn.scaled_dot_product_attention


def _visibility(
    like: Tensor, keys: int, heads: int, mask: Tensor | None, padding: Tensor | None
) -> dict[str, Any] | None:
    """`key_mask` and `bias` from PyTorch's masks, where True means *drop*. None if one of them is bad."""
    batch, queries, _ = like.shape
    for given, shapes in (mask, ((queries, keys), (batch * heads, queries, keys))), (padding, ((batch, keys),)):
        if given is not None and (
            given.shape not in shapes or not (given.dtype == torch.bool or given.is_floating_point())
        ):
            return None
    key_mask, bias = None, None
    if mask is not None:
        bias = mask if mask.is_floating_point() else like.new_zeros(mask.shape).masked_fill(mask, -math.inf)
        bias = bias.unflatten(0, (batch, heads)) if bias.ndim == 3 else bias
    if padding is not None:
        key_mask = padding != -math.inf if padding.is_floating_point() else ~padding
        if padding.is_floating_point():  # containers turn a bool mask into zeros and -inf
            unknown = padding.requires_grad or torch.compiler.is_compiling() or not is_plain_input(like)
            if unknown or padding.masked_fill(~key_mask, 0).any():
                bias = padding[:, None, None] if bias is None else bias + padding[:, None, None]
    return {"key_mask": key_mask, "bias": bias}


def multihead_refusal(module: Any) -> str | None:
    return "it has add_bias_kv or add_zero_attn" if module.bias_k is not None or module.add_zero_attn else None


def _attend_heads(module: Any, inputs: list[Tensor], mask: Any, padding: Any, is_causal: bool) -> Tensor | None:
    if multihead_refusal(module) or any(
        x.is_nested or x.ndim != inputs[0].ndim or x.ndim not in (2, 3) for x in inputs
    ):
        return None
    batched = inputs[0].ndim == 3
    inputs = [x[None] if not batched else x if module.batch_first else x.transpose(0, 1) for x in inputs]
    padding = padding if batched or padding is None else padding[None]
    options = _visibility(inputs[0], inputs[1].shape[1], module.num_heads, None if is_causal else mask, padding)
    if options is None or (is_causal and mask is None) or any(len(x) != len(inputs[0]) for x in inputs):
        return None
    separate = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    weights = module.in_proj_weight.chunk(3) if module._qkv_same_embed_dim else separate
    biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    q, k, v = (
        functional.linear(*part).unflatten(-1, (module.num_heads, -1))
        for part in zip(inputs, weights, biases, strict=True)
    )
    dropout = module.dropout if module.training else 0.0
    out = attention(q, k, v, causal=is_causal, q_offset=0, dropout=dropout, layout="blhd", **options).flatten(2)
    out = out[0] if not batched else out if module.batch_first else out.transpose(0, 1)
    return functional.linear(out, module.out_proj.weight, module.out_proj.bias).contiguous()


def multihead(base: Any) -> dict[str, Any]:
    def forward(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        out = (
            None if need_weights else _attend_heads(module, [query, key, value], attn_mask, key_padding_mask, is_causal)
        )
        options = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        return base.forward(module, query, key, value, *options) if out is None else (out, None)

    return {"forward": forward}


def ordinary(module: Any, x: Tensor) -> Tensor:
    batch_axis = 0 if module.self_attn.batch_first else 1
    return nn.TransformerEncoderLayer.forward(module, x.movedim(0, batch_axis)).movedim(batch_axis, 0)


def fast_layer(base: Any) -> dict[str, Any]:
    def forward(
        module: Any,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if is_plain_input(src) and not (is_causal and src_mask is None):
            heads, batch_first = module.self_attn.num_heads, module.self_attn.batch_first
            x = src if batch_first else src.transpose(0, 1)
            options = _visibility(x, x.shape[1], heads, None if is_causal else src_mask, src_key_padding_mask)
            layer = described(module, ordinary)
            if options is not None and not isinstance(layer, str):
                packing = Packing(
                    len(x), x.shape[1], options["key_mask"], bool(is_causal), KEEPS_PADDING in vars(module)
                )
                out = run_layer(layer, x, packing, options["bias"], module.training)
                return out if batch_first else out.transpose(0, 1).contiguous()
        return base.forward(module, src, src_mask, src_key_padding_mask, is_causal)

    return {"forward": forward}


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ours = function is _SDPA and args and type(args[0]) is Tensor and args[0].is_cpu and not args[0].is_nested
        ours = ours and args[0].dtype != torch.float64
        return (scaled_dot_product_attention if ours else function)(*args, **kwargs or {})


def _calls_sdpa(function: Any, depth: int = 2) -> bool:
    """By name, itself or through the plain functions that it names."""
    if not isinstance(function, types.FunctionType) or function.__globals__.get("__name__", "").startswith("torch."):
        return False
    codes, names = [function.__code__], set[str]()
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        names.update(code.co_names)
    named = [getattr(function, "__wrapped__", None), *(function.__globals__.get(name) for name in names)]
    if "scaled_dot_product_attention" in names or any(value is _SDPA for value in named):
        return True
    return depth > 0 and any(_calls_sdpa(value, depth - 1) for value in named)


@functools.cache
def sdpa_methods(kind: type) -> list[str]:
    members = {name: value for ancestor in reversed(kind.__mro__) for name, value in vars(ancestor).items()}
    return [name for name, value in members.items() if name != "__init__" and _calls_sdpa(value)]


def sdpa_caller(base: type) -> dict[str, Any]:
    """Only the methods that call it are watched: watching costs 3 us on every operation, and checkpointing may run one
    of them again without the `forward` around it."""

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            with _Redirect():
                return method(*args, **kwargs)

        return call

    return {name: watched(getattr(base, name)) for name in sdpa_methods(base)}
