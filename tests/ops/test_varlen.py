import math

import pytest
import torch
from oracles.attention import BACKENDS
from oracles.packed import bounds, check

import heedful
from heedful._core.values import RULES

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


@pytest.mark.one_in(3)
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
    check(q, k, v, q_lengths, k_lengths, backend, **options)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_numpy_and_no_sequence_at_all(backend):
    q, k, v = torch.randn(3, 20, 2, 8)
    expected = heedful.varlen_attention(q, k, v, bounds([5, 12]), causal=True)
    found = heedful.varlen_attention(*(x.numpy() for x in (q, k, v, bounds([5, 12]))), causal=True, backend=backend)
    torch.testing.assert_close(torch.from_numpy(found), expected)
    assert not heedful.varlen_attention(q, k, v, bounds([]), dropout=0.5, backend=backend).any()


@pytest.mark.parametrize("wild", [[0, 5, 10**9], [-7, 30, 4], [2**62, -(2**62), 3]], ids=str)
def test_boundaries_that_cannot_be_checked_are_clamped(wild, monkeypatch):
    monkeypatch.setitem(RULES, "rising_boundaries", lambda *arguments: None)  # as in JAX, or in a call of the operator
    q = torch.randn(20, 2, 8, requires_grad=True)
    out = torch.func.vmap(lambda cu: heedful.varlen_attention(q, q, q, cu))(torch.tensor([wild, [0, 8, 20]]))
    assert out.isfinite().all()
    assert torch.autograd.grad(out.sum(), q)[0].isfinite().all()
    torch.testing.assert_close(out[1], heedful.varlen_attention(q, q, q, bounds([8, 12])))
