import math
from itertools import accumulate, pairwise

import pytest
import torch
from oracle import BACKENDS, assert_accurate, formula, kept_weights, results

import heedful

pytestmark = pytest.mark.usefixtures("poisoned_memory")
LENGTHS = {
    "self": ([5, 0, 130, 1, 64], None),
    "cross": ([5, 0, 130, 3, 70], [9, 4, 100, 0, 200]),
    "decoding": ([1, 1, 0, 2, 1], [700, 3, 8, 1500, 0]),
    "long": ([0, 0, 700, 0, 0], None),
}
OPTIONS = {
    "plain": dict,
    "causal": lambda: {"causal": True, "alibi": torch.rand(4)},
    "everything": lambda: {"window": (30, 4), "scale": torch.rand(4) / 2, "softcap": 4.0, "alibi": torch.rand(5, 4),
                           "sinks": torch.randn(4), "dropout": 0.25, "seed": 9},
}  # fmt: skip


def bounds(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def one_at_a_time(q, k, v, cu_q, cu_k, alibi=None, seed=None, **options):
    outs, lses = [], []
    for index, ((q0, q1), (k0, k1)) in enumerate(zip(pairwise(cu_q), pairwise(cu_k), strict=True)):
        slopes = alibi[index] if alibi is not None and alibi.ndim == 2 else alibi
        kept = seed and kept_weights((len(cu_q) - 1, 4, q1 - q0, k1 - k0), options["dropout"], seed)[index]
        rows = (x.transpose(0, 1) for x in (q[q0:q1], k[k0:k1], v[k0:k1]))
        out, lse = formula(*rows, alibi=slopes, kept=kept, **options)
        outs.append(out.transpose(0, 1))
        lses.append(lse)
    spare = len(q) - cu_q[-1]
    outs.append(q.new_zeros(spare, 4, v.shape[-1]))
    return torch.cat(outs), torch.cat([*lses, q.new_full((4, spare), -math.inf)], -1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("spare_rows", [0, 7])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("lengths", LENGTHS)
def test_packed_equals_one_at_a_time(lengths, options, spare_rows, dtype, backend):
    heedful.set_num_threads(7)
    q_lengths, k_lengths = LENGTHS[lengths]
    cu_q, cu_k, options = bounds(q_lengths), bounds(k_lengths or q_lengths), OPTIONS[options]()
    q, k, v = (
        torch.cat([torch.randn(cu[-1], heads, dim), torch.full((spare_rows, heads, dim), math.nan)]).to(dtype)
        for cu, heads, dim in ((cu_q, 4, 32), (cu_k, 2, 32), (cu_k, 2, 24))
    )

    def ours(q, k, v, **options):
        return heedful.varlen_attention(q, k, v, cu_q, k_lengths and cu_k, **options, return_lse=True, backend=backend)

    def dense(**arguments):
        return one_at_a_time(cu_q=cu_q.tolist(), cu_k=cu_k.tolist(), **arguments)

    exact, naive = results(dense, q, k, v, options, torch.float64), results(dense, q, k, v, options)
    for name, got in results(ours, q, k, v, options).items():
        assert_accurate(name, got, exact[name], naive[name], dtype)
    assert_accurate("out", ours(q, k, v, **options)[0], exact["out"], naive["out"], dtype)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_numpy_and_no_sequence_at_all(backend):
    q, k, v = torch.randn(3, 20, 2, 8)
    expected = heedful.varlen_attention(q, k, v, bounds([5, 12]), causal=True)
    found = heedful.varlen_attention(*(x.numpy() for x in (q, k, v, bounds([5, 12]))), causal=True, backend=backend)
    torch.testing.assert_close(torch.from_numpy(found), expected)
    assert not heedful.varlen_attention(q, k, v, bounds([]), dropout=0.5, backend=backend).any()


@pytest.mark.parametrize("wild", [[0, 5, 10**9], [-7, 30, 4], [2**62, -(2**62), 3]], ids=str)
def test_boundaries_that_cannot_be_checked_are_clamped(wild):
    q = torch.randn(20, 2, 8, requires_grad=True)
    out = torch.func.vmap(lambda cu: heedful.varlen_attention(q, q, q, cu))(torch.tensor([wild, [0, 8, 20]]))
    assert out.isfinite().all()
    assert torch.autograd.grad(out.sum(), q)[0].isfinite().all()
    torch.testing.assert_close(out[1], heedful.varlen_attention(q, q, q, bounds([8, 12])))
