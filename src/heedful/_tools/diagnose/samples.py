"""The calls that `heedful check` makes: small, ragged, and between them using every kernel and option."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from heedful._ops.attention import attention, varlen_attention
from heedful._ops.attention.block_masks import block_mask
from heedful._ops.cosine import cosine_attention
from heedful._ops.delta import delta_attention
from heedful._ops.linear import linear_attention, random_projection
from heedful._ops.neighborhood import neighborhood_attention
from heedful._ops.paged import paged_attention
from heedful._ops.sparse import sparse_attention
from heedful._tools.diagnose.int8_samples import through_int8_cache


class Sample(NamedTuple):
    function: Callable[..., Any]
    shapes: Mapping[str, tuple[int, ...]]  # of the random inputs
    options: dict[str, Any]  # NumPy arrays among them are converted, and keep their dtypes
    has_native_kernel: bool = False
    has_gradients: bool = True  # for all the random inputs
    has_triton_kernel: bool = True
    has_function: bool = False
    with_tangents: bool = False  # it checks forward mode and second derivatives, which PyTorch fuses on the CPU
    is_int8: bool = False  # its error is then that of eight bits, in any dtype
    is_only_numpy: bool = False


def _qkv(*shape: int) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys("qkv", shape)


def _last_token(q: Any, k: Any, v: Any, **options: Any) -> Any:
    past, new = ([x[..., tokens, :] for x in (q, k, v)] for tokens in (slice(-1), slice(-1, None)))
    return linear_attention(*new, state=linear_attention(*past, return_state=True, **options)[1], **options)


def _decayed(rates: Any, **arguments: Any) -> Any:
    return linear_attention(log_decay=-rates * rates, **arguments)


def _delta(gates: Any, rates: Any, **arguments: Any) -> Any:
    return delta_attention(**arguments, beta=1 / (1 + gates * gates), channel_log_decay=-rates * rates / 8)


def _with_functions(**arguments: Any) -> Any:
    """The mask has enough heads to be made by its kernel."""
    mask = block_mask(lambda b, h, i, j: (i // 100 >= j // 70) & (j != h), None, 16, 260, 520)
    return attention(**arguments, mask=mask, score_mod=lambda score, b, h, i, j: score - abs(i - j) / (h + 9))


def _paged(queries: int, heads: int, **options: Any) -> Sample:
    shapes = {"q": (2, queries, heads, 32), **dict.fromkeys(("k_pages", "v_pages"), (30, 7, 2, 32))}
    table = np.random.default_rng(0).integers(30, size=(2, 20))
    options |= {"page_table": table, "key_lengths": np.array([131, 45])}
    return Sample(paged_attention, shapes, options, has_gradients=False)


def _with_shared_pages() -> Sample:
    shapes = {"q": (4, 1, 6, 32), **dict.fromkeys(("k_pages", "v_pages"), (12, 70, 2, 32))}
    table = np.column_stack([np.tile(np.arange(4), (4, 1)), np.arange(4, 12).reshape(4, 2)])
    return Sample(
        paged_attention, shapes, {"page_table": table, "key_lengths": np.array([300, 420, 281, 9])}, has_gradients=False
    )


def samples() -> dict[str, Sample]:
    def padding(*shape: int) -> Any:
        return np.random.default_rng(0).random(shape) < 0.8

    rows, grouped = _qkv(2, 4, 131, 40), {"q": (2, 4, 131, 40), "k": (2, 2, 131, 40), "v": (2, 2, 131, 24)}
    favor = {"feature_map": "favor", "projection": random_projection(50, 40), "causal": True}
    scores = {"softcap": 5.0, "alibi": np.full(4, 0.1, np.float32), "window": (40, 9), "dropout": 0.2, "seed": 1}
    chosen = np.random.default_rng(0).integers(-1, 131, (2, 1, 131, 19))
    extras = dict.fromkeys(("extra_keys", "extra_values"), (1, 3, 2, 24))
    return {
        "attention": Sample(attention, grouped, {"causal": True, "key_mask": padding(2, 131)}, True),
        "attention, all options": Sample(attention, {**rows, "bias": (131, 131), "sinks": (4,)}, scores),
        "attention, decoding": Sample(attention, {**_qkv(1, 2, 1100, 32), "q": (1, 4, 1, 32)}, {}, True),
        "attention, one query": Sample(attention, {**_qkv(1, 2, 300, 24), "q": (1, 2, 1, 24), "bias": (1, 300)}, {}),
        "attention, functions": Sample(
            _with_functions, {**_qkv(1, 2, 520, 16), "q": (1, 16, 260, 16)}, {}, has_function=True
        ),
        "attention, tangents": Sample(attention, {**rows, "sinks": (4,)}, scores, with_tangents=True),
        "attention, int8": Sample(
            attention,
            {**_qkv(1, 1, 640, 40), "q": (1, 4, 130, 40)},
            {"precision": "int8"},
            has_gradients=False,
            has_triton_kernel=False,
            is_int8=True,
        ),
        "attention, int8 cache": Sample(
            through_int8_cache,
            {**_qkv(1, 2, 400, 40), "q": (1, 6, 2, 40)},
            {},
            has_gradients=False,
            is_int8=True,
            is_only_numpy=True,
        ),
        "sparse": Sample(
            sparse_attention,
            {**grouped, "sinks": (4,)},
            {"indices": chosen, "softcap": 5.0},
            True,
            has_triton_kernel=False,
        ),
        "varlen": Sample(varlen_attention, _qkv(150, 2, 32), {"cu_seqlens_q": np.array([0, 5, 5, 150])}),
        "paged": _paged(queries=40, heads=4, window=(50, 0)),
        "paged, decoding": _paged(queries=1, heads=6, softcap=5.0),
        "paged, one query": _paged(queries=1, heads=2),
        "paged, shared": _with_shared_pages(),
        "cosine": Sample(cosine_attention, rows, {}, True),
        "linear, favor": Sample(linear_attention, grouped, {**favor, "key_mask": padding(2, 131)}),
        "linear, decay": Sample(_decayed, {**rows, "rates": (4, 131)}, {"causal": True}),
        "linear, cross": Sample(linear_attention, {**rows, "q": (2, 4, 9, 40)}, {}),
        "linear, one step": Sample(_last_token, rows, favor),
        "linear, tangents": Sample(linear_attention, grouped, favor, with_tangents=True),
        "delta": Sample(
            _delta, {**rows, "gates": (4, 131), "rates": (4, 131, 40)}, {"normalize_qk": True}, has_triton_kernel=False
        ),
        "neighborhood, tangents": Sample(
            neighborhood_attention, _qkv(1, 15, 14, 2, 24), {"kernel_size": 5}, with_tangents=True
        ),
        "neighborhood, 1-D": Sample(neighborhood_attention, _qkv(1, 200, 2, 24), {"kernel_size": 33, "causal": True}),
        "neighborhood, 2-D": Sample(
            neighborhood_attention,
            {**_qkv(1, 15, 14, 2, 24), "rpb": (2, 9, 9)},
            {"kernel_size": 5, "dilation": 2, "key_mask": padding(1, 15, 14)},
        ),
        "neighborhood, small windows": Sample(
            neighborhood_attention, {**_qkv(1, 15, 14, 2, 24), "rpb": (2, 5, 5)}, {"kernel_size": 3}
        ),
        "neighborhood, 3-D": Sample(
            neighborhood_attention, {**_qkv(1, 5, 6, 7, 2, 24), **extras}, {"kernel_size": 4, "stride": 2}
        ),
    }
