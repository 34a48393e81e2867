"""A call of every operation and layer, for the tests that apply to them all.

Each case is a function of tensors, with a function that makes them for a batch size and a map of (rows, columns).
"""

import functools

import torch

import heedful
from heedful import nn
from heedful.compat import fla, flash_attn, natten, performer, xformers
from heedful.compat.natten import functional as natten_functions
from heedful.compat.torch import scaled_dot_product_attention

PROJECTION = heedful.random_projection(12, 8)
FAVOR = {"feature_map": "favor", "projection": PROJECTION}


def heads_first(batch, rows, columns):
    return [torch.randn(batch, 2, rows * columns, 8) for _ in range(3)]


def heads_last(batch, rows, columns):
    return [torch.randn(batch, rows * columns, 2, 8) for _ in range(3)]


def maps(batch, rows, columns):
    return [torch.randn(batch, rows, columns, 2, 8) for _ in range(3)]


def heads_first_maps(batch, rows, columns):
    return [torch.randn(batch, 2, rows, columns, 8) for _ in range(3)]


def padded(batch, rows, columns):
    return [*heads_first(batch, rows, columns), (torch.rand(batch, rows * columns) < 0.8).long()]


def chosen(batch, rows, columns):
    return [*heads_first(batch, rows, columns), torch.randint(-1, rows * columns, (batch, 1, rows * columns, 5))]


def boundaries(batch, rows, columns):
    return torch.tensor([0, *sorted(torch.randint(rows * columns, (batch - 1,)).tolist()), rows * columns])


def packed(*sizes):
    return [*(x[0] for x in heads_last(*sizes)), boundaries(*sizes)]


def one_packed_row(*sizes):
    return [*heads_first(1, *sizes[1:]), boundaries(*sizes)]


def paged(batch, rows, columns):
    table, lengths = torch.randint(rows, (batch, 3)), torch.randint(1, 3 * columns, (batch,))
    return [torch.randn(batch, 1, 2, 8), *torch.randn(2, rows, columns, 2, 8), table, lengths]


def sequence(batch, rows, columns):
    return [torch.randn(batch, rows * columns, 16)]


def image(batch, rows, columns):
    return [torch.randn(batch, rows, columns, 16)]


def tokens(batch, rows, columns):
    return [torch.randint(20, (batch, rows * columns))]


def with_options(q, k, v, real, **options):
    per_head = {"scale": q[0, :, 0, 0].sigmoid(), "sinks": q[0, :, 0, 1], "alibi": q[0, :, 0, 2].detach().abs()}
    out, lse = heedful.attention(
        q, k, v, key_mask=real, bias=q[..., :1] * k[..., 0].unsqueeze(-2), **per_head, window=(9, 2), softcap=5.0,
        dropout=0.2, seed=3, return_lse=True, **options,
    )  # fmt: skip
    return out + lse[..., None]


def merged(q, k, v):
    parts = [heedful.attention(q, k[:, :, i::2], v[:, :, i::2], return_lse=True) for i in range(2)]
    return heedful.merge_attention(*zip(*parts, strict=True))[0]


def continued(q, k, v, **options):
    options |= {"causal": True, "log_decay": -q[..., :1, 0].sigmoid(), **FAVOR}
    state = heedful.linear_attention(v, q, k, return_state=True, **options)[1]
    return heedful.linear_attention(q, k, v, state=state, **options)


def gated(q, k, v):
    return heedful.linear_attention(q, k, v, causal=True, channel_log_decay=-q[..., :1].sigmoid(), **FAVOR)


def delta(q, k, v, cu_seqlens=None, **options):
    options |= {"log_decay": -k[..., 0].sigmoid(), "normalize_qk": True, "cu_seqlens": cu_seqlens}
    state = heedful.delta_attention(v, q, k, q[..., 0].sigmoid(), return_state=True, **options)[1]
    return heedful.delta_attention(q, k, v, q[..., 0].sigmoid(), state=state, **options)


def neighborhood(q, k, v, **options):
    extras = {"extra_keys": v[:, 0, :2], "extra_values": k[:, 0, :2], "rpb": q[0, :5, :3, :, 0].movedim(-1, 0)}
    return heedful.neighborhood_attention(q, k, v, (3, 2), dilation=(1, 2), **extras, **options)


def by_reference(function):
    return functools.partial(function, backend="reference")


OPERATIONS = {
    "attention": (lambda q, k, v: heedful.attention(q, k, v, causal=True), heads_first),
    "attention heads last": (lambda q, k, v: heedful.attention(q, k, v, layout="blhd"), heads_last),
    "attention with a key mask": (lambda q, k, v, real: heedful.attention(q, k, v, key_mask=real != 0), padded),
    "attention with options": (with_options, padded),
    "attention by the reference": (by_reference(with_options), padded),
    "native attention": (lambda q, k, v: heedful.attention(q, k, v, causal=True, backend="native"), heads_first),
    "varlen": (lambda *given: heedful.varlen_attention(*given, causal=True), packed),
    "paged": (heedful.paged_attention, paged),
    "sparse": (heedful.sparse_attention, chosen),
    "cosine": (lambda q, k, v: heedful.cosine_attention(q, k, v, layout="blhd"), heads_last),
    "merge": (merged, heads_first),
    "weights": (lambda q, k, v: heedful.attention_weights(q, k, causal=True) @ v, heads_first),
    "linear": (lambda q, k, v: heedful.linear_attention(q, k, v, layout="blhd"), heads_last),
    "linear with a state": (continued, heads_first),
    "linear by the reference": (by_reference(continued), heads_first),
    "gated linear": (gated, heads_first),
    "packed linear": (
        lambda q, k, v, ends: heedful.linear_attention(q, k, v, cu_seqlens=ends, **FAVOR),
        one_packed_row,
    ),
    "delta": (delta, heads_first),
    "packed delta": (delta, one_packed_row),
    "delta by the reference": (by_reference(delta), heads_first),
    "neighborhood": (neighborhood, maps),
    "neighborhood by the reference": (by_reference(neighborhood), maps),
}
_RICH = {"causal": True, "local_heads": 1, "window": (5, 0), "rotary": True, "num_features": 12}
LAYERS = {
    "Attention": (lambda: nn.Attention(16, 2, kv_heads=1, causal=True), sequence),
    "CosineAttention": (lambda: nn.CosineAttention(16, 2), sequence),
    "PerformerAttention": (lambda: nn.PerformerAttention(16, 2, **_RICH), sequence),
    "DeltaAttention": (lambda: nn.DeltaAttention(16, 2, decay="channel"), sequence),
    "NeighborhoodAttention": (lambda: nn.NeighborhoodAttention(16, 2, kernel_size=(3, 3), rpb=True), image),
}


def unfused(q, k, v):
    return natten_functions.na2d_av(natten_functions.na2d_qk(q, k, 3, 1, is_causal=(False, True)).softmax(-1), v, 3, 1)


def gated_delta(q, k, v):
    gates = -q[..., 0].sigmoid(), k[..., 0].sigmoid()
    return fla.chunk_gated_delta_rule(q, k, v, *gates, use_qk_l2norm_in_kernel=True)[0]


STAND_INS = {
    "sdpa": (lambda q, k, v: scaled_dot_product_attention(q, k, v, is_causal=True), heads_first),
    "flash_attn": (lambda q, k, v: flash_attn.flash_attn_func(q, k, v, causal=True), heads_last),
    "flash_attn varlen": (lambda *given: flash_attn.flash_attn_varlen_func(*given, given[3], 99, 99), packed),
    "xformers": (lambda *qkv: xformers.memory_efficient_attention(*qkv, xformers.LowerTriangularMask()), heads_last),
    "natten": (lambda q, k, v: natten_functions.na2d(q, k, v, 3), maps),
    "unfused natten": (unfused, heads_first_maps),
    "fla": (gated_delta, heads_last),
}
_SMALL = {"heads": 2, "dim_head": 8, "local_window_size": 8}
STAND_IN_LAYERS = {
    "natten 1-D layer": (lambda: natten.NeighborhoodAttention1D(16, 2, 3), sequence),
    "natten 2-D layer": (lambda: natten.NeighborhoodAttention2D(16, 2, 3), image),
    "performer's FastAttention": (lambda: performer.FastAttention(8), heads_first),
    "performer's SelfAttention": (lambda: performer.SelfAttention(16, local_heads=1, **_SMALL), sequence),
    "PerformerLM": (
        lambda: performer.PerformerLM(num_tokens=20, max_seq_len=99, dim=16, depth=1, causal=True, **_SMALL),
        tokens,
    ),
}
NAMES = [*OPERATIONS, *LAYERS, *STAND_INS, *STAND_IN_LAYERS]


def case(name):
    """The function or the layer, and what makes its inputs."""
    if name in OPERATIONS | STAND_INS:
        function, make = (OPERATIONS | STAND_INS)[name]
        return lambda *inputs: function(*inputs), make
    build, make = (LAYERS | STAND_IN_LAYERS)[name]
    return build().eval(), make
