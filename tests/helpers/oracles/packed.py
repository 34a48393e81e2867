"""Packed attention as the dense formula on one sequence at a time."""

import math
from itertools import accumulate, pairwise

import torch

import heedful
from oracles.attention import Expected, formula, kept_weights, results


def bounds(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def one_at_a_time(q, k, v, cu_q, cu_k, alibi=None, seed=None, **options):
    outs, lses = [], []
    for index, ((q0, q1), (k0, k1)) in enumerate(zip(pairwise(cu_q), pairwise(cu_k), strict=True)):
        slopes = alibi[index] if alibi is not None and alibi.ndim == 2 else alibi
        kept = seed and kept_weights((len(cu_q) - 1, q.shape[1], q1 - q0, k1 - k0), options["dropout"], seed)[index]
        rows = (x.transpose(0, 1) for x in (q[q0:q1], k[k0:k1], v[k0:k1]))
        out, lse = formula(*rows, alibi=slopes, kept=kept, **options)
        outs.append(out.transpose(0, 1))
        lses.append(lse)
    spare = len(q) - cu_q[-1]
    outs.append(q.new_zeros(spare, q.shape[1], v.shape[-1]))
    return torch.cat(outs), torch.cat([*lses, q.new_full((q.shape[1], spare), -math.inf)], -1)


def check(q, k, v, q_lengths, k_lengths, backend, **options):
    """Without `k_lengths`, the keys are packed as the queries are."""
    cu_q, cu_k = bounds(q_lengths), bounds(k_lengths or q_lengths)

    def tokens_first(out, lse):
        return out, lse.T

    def ours(q, k, v, **options):
        cu_seqlens = cu_q, k_lengths and cu_k
        return tokens_first(
            *heedful.varlen_attention(q, k, v, *cu_seqlens, **options, return_lse=True, backend=backend)
        )

    def dense(**arguments):
        return tokens_first(*one_at_a_time(cu_q=cu_q.tolist(), cu_k=cu_k.tolist(), **arguments))

    runs = results(ours, q, k, v, options), {"out": ours(q, k, v, **options)[0]}
    Expected(dense, q, k, v, options).assert_met_by(*runs)
