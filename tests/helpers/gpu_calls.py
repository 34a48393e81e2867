"""One call of each kind that the Triton kernels are compiled for."""

import functools

import torch

import heedful


def calls(dtype, dim, device, length=4096):
    def rows(*shape, dtype=dtype, trained=True):
        return torch.ones(shape, dtype=dtype, device=device, requires_grad=trained and dtype.is_floating_point)

    def qkv(queries=length, keys=length, trained=True):
        return [rows(2, heads, n, dim, trained=trained) for heads, n in ((8, queries), (2, keys), (2, keys))]

    def every_option():
        options = {"mask": rows(length, length, dtype=torch.bool), "bias": bias, "key_mask": padding}
        options |= {"window": (512, 0), "softcap": 30.0, "alibi": rows(8, trained=False), "dropout": 0.1, "seed": 1}
        return exact(*qkv(), scale=rows(8), sinks=rows(8), q_offset=rows(2, dtype=torch.int64), **options)

    def neighborhood(*lengths, kernel=7, **options):
        inputs = [rows(2, *(min(each, length // 3) for each in lengths), 4, dim) for _ in range(3)]
        return heedful.neighborhood_attention(*inputs, kernel, backend="triton", **options)

    def with_state(tokens, **options):
        options |= {"causal": True, "return_state": True, "key_mask": padding[:, :tokens]}
        _, state = linear(*qkv(tokens, tokens, tokens > 1), **options)
        return linear(*qkv(tokens, tokens, tokens > 1), state=state, **options)[0]

    def paged(*queries, **options):
        q, k, v = (rows(*shape, dim, trained=False) for shape in ((*queries, 8), (512, 16, 2), (512, 16, 2)))
        table, lengths = rows(2, length // 16, dtype=torch.int32), rows(2, dtype=torch.int32) * length
        return heedful.paged_attention(q, k, v, table, lengths, backend="triton", **options)

    exact, linear = (functools.partial(f, backend="triton") for f in (heedful.attention, heedful.linear_attention))
    padding, extra, bias = rows(2, length, dtype=torch.bool), rows(2, 4, 4, dim), rows(1, 8, length, length)
    favor = {"feature_map": "favor", "projection": rows(min(4 * dim, 256), dim, dtype=torch.float32, trained=False)}
    bounds, odd = torch.arange(3, device=device) * (length // 2), length + 3
    packed = [rows(length, 8, dim) for _ in range(3)]
    return {
        "causal": lambda: exact(*[rows(2, 8, length, dim)] * 3, causal=True),
        "padded": lambda: exact(*qkv(odd, odd), key_mask=rows(2, odd, dtype=torch.bool), causal=True),
        "packed": lambda: heedful.varlen_attention(*packed, bounds, window=(512, 0), backend="triton"),
        "softcap": lambda: exact(*qkv(), softcap=30.0, causal=True),
        "bias": lambda: exact(*qkv(), bias=bias),
        "options": every_option,
        "decode": lambda: exact(*qkv(1, trained=False), key_mask=padding, causal=True),
        "paged": lambda: paged(2, 1),
        "paged-prefill": lambda: paged(length, cu_seqlens_q=bounds),
        "ones": lambda: exact(*[rows(1, 1, dim)] * 3, window=(1, 1), q_offset=1, dropout=0.5, seed=1),
        "line": lambda: neighborhood(length),
        "long-line": lambda: neighborhood(length, kernel=length // 4),
        "picture": lambda: neighborhood(56, 56),
        "map": lambda: neighborhood(56, 56, rpb=rows(4, 13, 13), extra_keys=extra, extra_values=extra, dilation=2),
        "volume": lambda: neighborhood(8, 24, 24, causal=(True, False, False), stride=2),
        "favor": lambda: linear(*qkv(), causal=True, **favor),
        "cross": lambda: linear(*qkv(1), **favor),
        "decay": lambda: with_state(length, log_decay=-rows(8, length), **favor),
        "elu": lambda: linear(*qkv(), causal=True),
        "step": lambda: with_state(1, log_decay=-rows(8, 1, trained=False), **favor),
    }
