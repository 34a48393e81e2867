"""Exact attention, dense and packed, and the two ways to look inside a call."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Literal

from heedful._core.arrays import Array
from heedful._core.checks import check_flag
from heedful._core.qkv import lse_if
from heedful._frameworks import Framework, framework_of
from heedful._frameworks.entry import bound
from heedful._ops.attention import reference
from heedful._ops.attention.cpu.int8 import plan as int8
from heedful._ops.attention.operation import EXACT, INT8
from heedful._ops.attention.options import dense_call, fresh_seeds, packed_call, seeds_for
from heedful._ops.attention.paths import with_seeds
from heedful._ops.attention.precision import check_precision, without_gradients
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.attention.triton.shortcut import decode_on_gpu
from heedful._ops.dispatch import Explanation, always_runs_on_cpu, choose, compute, explain_call

Window = tuple[int | None, int | None]


def _why_full_precision(framework: Framework, call: AttentionCall, backend: Any) -> str | None:
    """For a call that asks for int8."""
    if backend not in (None, "cpu") or choose(framework, INT8, call, (), None) != "cpu":
        return "only heedful's CPU kernels multiply in int8"
    return int8.why_no_gain(call, framework.dtype_name(call.q))


def run_attention(framework: Framework, call: AttentionCall, return_lse: Any, backend: Any, precision: Any) -> Any:
    operation = EXACT
    if check_precision("precision", precision):
        call = without_gradients(framework, call)
        operation = EXACT if _why_full_precision(framework, call, backend) else INT8
    outputs = compute(framework, operation, call, lse_if(return_lse), backend)
    return (outputs.out, outputs.lse[..., 0]) if return_lse else outputs.out


def _call_to_bind(
    framework: Framework,
    *arrays: Array,
    return_lse: Any = False,
    backend: Any = None,
    precision: Any = None,
    **options: Any,
) -> AttentionCall | None:
    call = dense_call(framework, *arrays, **options)
    if check_precision("precision", precision) and not _why_full_precision(
        framework, without_gradients(framework, call), backend
    ):
        return None
    if call.dropout and call.seeds is None:
        call = call._replace(seeds=seeds_for(framework, 0, call))  # each call draws its own
    return call if always_runs_on_cpu(framework, EXACT, call, backend) else None


@bound(
    EXACT,
    _call_to_bind,
    takes="mask key_mask bias causal window q_offset scale softcap alibi sinks dropout seed layout return_lse "
    "precision backend",
    on_gpu=decode_on_gpu,
    draw=fresh_seeds,
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    score_mod: Callable[..., Any] | None = None,
    mask: Array | None = None,
    key_mask: Array | None = None,
    bias: Array | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Array | None = None,
    scale: float | Array | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    layout: str = "bhld",
    return_lse: bool = False,
    precision: Literal["int8"] | None = None,
    backend: str | None = None,
) -> Any:
    """Exact softmax attention, with every option fused and nothing of size Lq x Lk in memory.

    Query i stands at position p = i + q_offset among the keys, and scores key j as::

        s = scale * q_i . k_j
        s = softcap * tanh(s / softcap)
        s += bias[i, j] - alibi[h] * |p - j|
        s = score_mod(s, b, h, i, j)

    All restrictions intersect. A query that sees no key gives zeros.

    Args:
        q: (*batch, H, Lq, D), a PyTorch tensor, a JAX array or a NumPy array. Batch axes broadcast.
        k: (*batch, Hkv, Lk, D). Query head h uses key head h // (H / Hkv).
        v: (*batch, Hkv, Lk, Dv).
        score_mod: (score, b, h, i, j) -> score: scalar code in the framework's operations, compiled into the kernels.
            It may index arrays that it captures, which get gradients. b is the flattened batch index.
        mask: bool, (Lq, Lk) or broadcasting from the full rank to (*batch, H, Lq, Lk). True means attend. Or a block
            mask, from `block_mask` or from PyTorch.
        key_mask: bool or 0/1, (*batch, Lk). Padded keys cost nothing and may hold NaN.
        bias: float, shaped like `mask`. Differentiable; -inf hides a key.
        causal: keep j <= p.
        window: (left, right) keeps p - left <= j <= p + right; None leaves a side open.
        q_offset: an integer, or (*batch,) of them. The default, Lk - Lq, suits a cache; 0 is PyTorch's alignment.
        scale: a number, or a differentiable array of shape () or (H,). The default is D ** -0.5.
        softcap: the bound on a score's size, before the bias.
        alibi: slopes, (H,) or (*batch, H).
        sinks: (H,), one more logit per head in the denominator. Differentiable.
        dropout: the probability of dropping a weight.
        seed: an integer, a JAX key, or integers that broadcast to (*batch, H). None draws from the framework's
            generator; JAX has none.
        layout: "bhld", or "blhd" for (*batch, length, heads, dim). Masks, biases and `lse` stay heads-first.
        return_lse: also return the log of each softmax denominator, (*batch, H, Lq). Differentiable.
        precision: "int8" runs both products in int8 wherever that is faster, with an error of about 1%. `explain` tells
            whether it does. It has no gradients.
        backend: "cpu", "triton", "native", "xla" or "reference" to force one; `explain` tells which None picks.

    Returns:
        The output, (*batch, H, Lq, Dv) in the inputs' layout, kind and dtype; with `return_lse`, (output, lse).
    """
    framework = framework_of(q)
    scores = scale, softcap, alibi, sinks, dropout, seed
    call = dense_call(framework, q, k, v, mask, key_mask, bias, causal, window, q_offset, *scores, layout, score_mod)
    return run_attention(framework, call, return_lse, backend, precision)


def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | Array | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_lse: bool = False,
    precision: Literal["int8"] | None = None,
    backend: str | None = None,
) -> Any:
    """`attention` within each of several sequences, packed end to end as (total, heads, dim).

    Sequence s has the rows cu_seqlens[s] to cu_seqlens[s + 1], and may be empty. Without `cu_seqlens_k`, the keys are
    packed as the queries are. Rows past the last boundary give zeros. The sequences are the batch axis of `alibi` and
    `seed`; `lse` is (H, total).
    """
    framework = framework_of(q)
    scores = scale, softcap, alibi, sinks, dropout, seed
    call = packed_call(framework, q, k, v, cu_seqlens_q, cu_seqlens_k, causal, window, *scores)
    return run_attention(framework, call, return_lse, backend, precision)


_OPTION_NAMES = tuple(inspect.unwrap(attention).__kwdefaults__)


def check_option_names(function: str, options: dict[str, Any]) -> None:
    for name in options:
        if name not in _OPTION_NAMES:
            raise TypeError(
                f"{function}() has no option {name!r}; it takes those of attention: {', '.join(_OPTION_NAMES)}"
            )


def attention_weights(q: Array, k: Array, **attention_options: Any) -> Any:
    """The dense (*batch, H, Lq, Lk) weights that `attention` would give the values, for looking at."""
    check_option_names("attention_weights", attention_options)
    with_lse = check_flag("return_lse", attention_options.pop("return_lse", False))
    backend = attention_options.pop("backend", None)
    if backend not in (None, "reference"):
        raise ValueError(f"backend must be None or 'reference', since no other forms the weights, got {backend!r}")
    if check_precision("precision", attention_options.pop("precision", None)):
        raise ValueError("precision must be None, since the weights are formed only at full precision")
    framework = framework_of(q)
    call = dense_call(framework, q, k, k, **attention_options)
    weights, lse = reference.weights(framework, with_seeds(framework, call))
    return (weights, lse[..., 0]) if with_lse else weights


def explain(q: Array, k: Array, v: Array, **attention_options: Any) -> Explanation:
    """Which backend `attention` would use for these arguments, and why. Nothing is computed."""
    check_option_names("explain", attention_options)
    return_lse, backend = attention_options.pop("return_lse", False), attention_options.pop("backend", None)
    asks_for_int8, framework = check_precision("precision", attention_options.pop("precision", None)), framework_of(q)
    call = dense_call(framework, q, k, v, **attention_options)
    if not asks_for_int8:
        return explain_call(framework, EXACT, call, lse_if(return_lse), backend)
    reason = _why_full_precision(framework, without_gradients(framework, call), backend)
    found = explain_call(framework, EXACT if reason else INT8, call, lse_if(return_lse), backend)
    return dataclasses.replace(found, precision=None if reason else "int8", why_not_int8=reason)
