"""`torch.nn.functional.scaled_dot_product_attention` on heedful."""

import math
from typing import Any

import torch
from torch import Tensor

from heedful._core.checks import broadcasts_to, common_shape, with_rank
from heedful._core.qkv import LARGEST_HEAD, LONGEST_SEQUENCE
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.private import SDPA
from heedful._frameworks.torch.storage import PLAIN_TYPES, check_allocated, is_causal_bias
from heedful._ops.attention import attention

_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"
_KERNEL_DTYPES = torch.float32, torch.bfloat16, torch.float16


def _is_dense_on_cpu(x: Any) -> bool:
    return type(x) in PLAIN_TYPES and x.is_cpu and x.layout is torch.strided and not x.is_nested


def _computing_dtype(x: Tensor) -> torch.dtype:
    is_cast = x.dtype in _KERNEL_DTYPES and arrays.is_autocasting(x)
    return torch.get_autocast_dtype("cpu") if is_cast else x.dtype


def _scores_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...] | None:
    """(*batch, H, Lq, Lk), or None unless the three go together and have sizes that the kernels serve."""
    q, k, v = tuple(query.shape), tuple(key.shape), tuple(value.shape)
    if min(len(q), len(k), len(v)) < (3 if enable_gqa else 2) or 0 in q or 0 in k or 0 in v:
        return None
    if q[-1] != k[-1] or k[-2] != v[-2] or q[-1] > LARGEST_HEAD or v[-1] > LARGEST_HEAD:
        return None
    if q[-2] > LONGEST_SEQUENCE or k[-2] > LONGEST_SEQUENCE:
        return None
    if q[:-2] == k[:-2] == v[:-2]:
        return *q[:-1], k[-2]
    if enable_gqa:
        if q[-3] % k[-3] or q[-3] % v[-3]:
            return None
        k, v = (*k[:-3], q[-3], *k[-2:]), (*v[:-3], q[-3], *v[-2:])
    leading = common_shape([q[:-2], k[:-2]])
    return None if leading is None or common_shape([leading, v[:-2]]) is None else (*leading, q[-2], k[-2])


def _is_finite_number(x: Any) -> bool:
    return isinstance(x, (float, int)) and -math.inf < x < math.inf


def _can_take(
    query: Any = None,
    key: Any = None,
    value: Any = None,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: Any = False,
) -> bool:
    if not (_is_dense_on_cpu(query) and _is_dense_on_cpu(key) and _is_dense_on_cpu(value)):
        return False
    if not (isinstance(is_causal, bool) and isinstance(enable_gqa, bool)):
        return False
    if not (_is_finite_number(dropout_p) and 0 <= dropout_p <= 1 and (scale is None or _is_finite_number(scale))):
        return False
    if query.dtype not in _KERNEL_DTYPES:
        return False
    if not query.dtype == key.dtype == value.dtype and not (
        _computing_dtype(query) == _computing_dtype(key) == _computing_dtype(value)
    ):
        return False
    scores = _scores_shape(query, key, value, enable_gqa)
    if scores is None or attn_mask is None:
        return scores is not None
    if is_causal:  # with a mask too, PyTorch's kernels differ in what they do
        return False
    if not _is_dense_on_cpu(attn_mask):
        is_original = is_causal_bias(attn_mask) and hasattr(attn_mask, "variant")
        return is_original and (attn_mask.seq_len_q, attn_mask.seq_len_kv) == scores[-2:]
    mask_dtypes = torch.bool, torch.float32, _computing_dtype(query)
    return _computing_dtype(attn_mask) in mask_dtypes and attn_mask.ndim >= 2 and broadcasts_to(attn_mask.shape, scores)


def can_take(*args: Any, **kwargs: Any) -> bool:
    """Whether heedful's CPU kernels serve this call of SDPA. It never raises: a faulty call is PyTorch's to refuse."""
    by_keyword = _PARAMETERS[len(args) :]
    is_well_formed = len(args) <= _PARAMETERS.index("scale") and all([name in by_keyword for name in kwargs])  # noqa: C419
    return is_well_formed and _can_take(*args, **kwargs)


def _is_top_left(bias: Any, is_causal: bool) -> bool:
    """Whether PyTorch reads this CausalBias as `is_causal=True`, whatever lengths it was made for."""
    if not hasattr(bias, "variant"):
        raise TypeError("attn_mask is a view or copy of a CausalBias, which holds no values; pass the original")
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, which has its own alignment; pass it with is_causal=False")
    return bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv


def _as_mask(bias: Any, device: torch.device) -> Tensor:
    pairs = torch.ones(bias.seq_len_q, bias.seq_len_kv, dtype=torch.bool, device=device)
    return pairs.tril(0 if bias.variant.name == "UPPER_LEFT" else bias.seq_len_kv - bias.seq_len_q)


def _bottom_right_option(bias: Any, q: Tensor, k: Tensor) -> dict[str, Any]:
    fits = (bias.seq_len_q, bias.seq_len_kv) == (q.shape[-2], k.shape[-2])
    return {"causal": True} if fits else {"mask": _as_mask(bias, q.device)}


def _is_special(x: Any) -> bool:
    """A nested tensor, or a subclass, such as DTensor, that may have its own way to attend."""
    if type(x) in PLAIN_TYPES:
        return x.is_nested
    return isinstance(x, Tensor) and not isinstance(x, private.TRACING_TENSORS) and not is_causal_bias(x)


def _is_left_to_pytorch(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any) -> bool:
    for x in query, key, value:
        if _is_special(x) or not 1 <= x.shape[-1] <= LARGEST_HEAD or (x.ndim > 2 and x.shape[-3] == 0):
            return True
    return attn_mask is not None and _is_special(attn_mask)


def _by_pytorch(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, is_causal: bool, **options: Any) -> Tensor:
    if is_causal_bias(attn_mask):
        attn_mask = _as_mask(attn_mask, query.device)
    if is_causal and attn_mask is not None:  # only some of its kernels take both
        seen = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
        attn_mask, is_causal = (
            torch.where(seen, attn_mask, -math.inf if attn_mask.is_floating_point() else False),
            False,
        )
    for name, x in ("query", query), ("key", key), ("value", value), ("attn_mask", attn_mask):
        if isinstance(x, Tensor):
            check_allocated(name, x)
    return SDPA(query, key, value, attn_mask, is_causal=is_causal, **options)


def _number(value: Any) -> Any:
    """PyTorch takes a bool, or a tensor without axes, for a float."""
    is_constant = isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad
    return float(value) if is_constant or isinstance(value, bool) else value


def _mask_option(attn_mask: Tensor | None, rank: int, keys: int) -> dict[str, Any]:
    if attn_mask is None:
        return {}
    if not isinstance(attn_mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor, got {type(attn_mask).__name__}")
    if attn_mask.ndim > rank:
        raise ValueError(f"attn_mask must have at most the inputs' {rank} axes, got {tuple(attn_mask.shape)}")
    attn_mask = with_rank(attn_mask, rank)
    if attn_mask.dtype != torch.bool:
        return {"bias": attn_mask}
    shared = all(attn_mask.shape[axis] == 1 or attn_mask.stride(axis) == 0 for axis in (-3, -2))
    if shared and attn_mask.shape[-1] == keys and attn_mask.numel() > 0:
        return {"key_mask": attn_mask[..., 0, 0, :]}  # padding, which then costs nothing
    return {"mask": attn_mask}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float | Tensor = 0.0,
    is_causal: bool = False,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
    *,
    precision: Any = None,
) -> Tensor:
    """As PyTorch's: causality is aligned top-left, and a bool mask is True where a query attends.

    Nested tensors, subclasses of Tensor, and heads that are empty or wider than 1,024 go to PyTorch's own function.
    """
    for name, given in ("query", query), ("key", key), ("value", value):
        if not isinstance(given, Tensor) or given.ndim < 2:
            raise TypeError(f"{name} must be a tensor of shape (..., length, dim)")
    if attn_mask is not None and is_causal_bias(attn_mask) and _is_top_left(attn_mask, is_causal):
        attn_mask, is_causal = None, True
    dropout_p = _number(dropout_p)
    if not (isinstance(scale, Tensor) and scale.is_floating_point() and scale.device == query.device):
        scale = _number(scale)  # otherwise it stays a tensor, which a tracer can follow
    if _is_left_to_pytorch(query, key, value, attn_mask):
        return _by_pytorch(
            query, key, value, attn_mask, is_causal, dropout_p=dropout_p, scale=scale, enable_gqa=enable_gqa
        )

    given_rank = max(query.ndim, key.ndim, value.ndim)
    rank = max(given_rank, 3)
    q, k, v = (with_rank(x, rank) for x in (query, key, value))
    q_heads, k_heads, v_heads = q.shape[-3], k.shape[-3], v.shape[-3]
    if not q_heads == k_heads == v_heads:
        heads = max(q_heads, k_heads, v_heads)
        if not enable_gqa and any(count not in (1, heads) for count in (q_heads, k_heads, v_heads)):
            raise ValueError(
                f"query, key and value must have the same number of heads, got {q_heads}, {k_heads} and {v_heads}; "
                "pass enable_gqa=True for grouped heads"
            )
        if q_heads == 1:
            q = q.expand(*q.shape[:-3], heads, -1, -1)
        if k_heads != v_heads:
            k, v = (x.repeat_interleave(math.lcm(k_heads, v_heads) // x.shape[-3], -3) for x in (k, v))

    if attn_mask is not None and is_causal_bias(attn_mask):
        options = _bottom_right_option(attn_mask, q, k)
    else:
        options = {"causal": is_causal, "q_offset": 0, **_mask_option(attn_mask, rank, k.shape[-2])}
    options.update(scale=scale, dropout=dropout_p, precision=precision)
    if q.stride(-3) < q.stride(-2):  # lay the output out as the query is, so that merging the heads copies nothing
        out = attention(q.swapaxes(-2, -3), k.swapaxes(-2, -3), v.swapaxes(-2, -3), layout="blhd", **options)
        out = out.swapaxes(-2, -3)
    else:
        out = attention(q, k, v, **options)
    if options["dropout"] or given_rank != 4 or q.shape[-1] != v.shape[-1]:
        # PyTorch's formula serves these, and its callers may view the result or change it in place.
        is_saved = arrays.requires_gradient(out)
        out = out.clone(memory_format=torch.contiguous_format) if is_saved else out.contiguous()
    return out[0] if given_rank == 2 else out
