import numpy as np
import pytest
import torch
from oracles.attention import kept_weights, qkv
from torch._functorch import config as partitioner
from torch.utils.checkpoint import checkpoint

import heedful
from heedful.nn import PerformerAttention


def kernel_mask(batch, heads, length, **options):
    """With equal scores and V the identity, the output shows which weights were kept."""
    q = torch.zeros(batch, heads, length, 1)
    return heedful.attention(q, q, torch.eye(length).expand(batch, heads, -1, -1), **options) > 0


@pytest.mark.parametrize("dropout", [0.1, 0.5, 0.9])
def test_the_mask_looks_independent(dropout):
    kept = kernel_mask(2, 4, 512, dropout=dropout, seed=0).double()
    x = (kept - (1 - dropout)) / (dropout * (1 - dropout)) ** 0.5
    other_seed = (kernel_mask(2, 4, 512, dropout=dropout, seed=1).double() - (1 - dropout)) / kept.std()
    rectangles = x * x.roll(1, -1) * x.roll(1, -2) * x.roll((1, 1), (-1, -2))
    for product in x, x * x.mT.triu(1), x * other_seed, rectangles, *(x * x.roll(1, axis) for axis in range(4)):
        assert product.mean().abs() < 5 / product.numel() ** 0.5
    for axis in -1, -2:
        assert 0.9 < (x.mean(axis) * 512**0.5).std() < 1.1


def test_the_mask_is_fixed_for_a_seed():
    """Runs are reproducible across versions only while this holds."""
    rows = ["".join(str(int(bit)) for bit in row) for row in kernel_mask(1, 1, 8, dropout=0.5, seed=42)[0, 0, :3]]
    assert rows == ["00111010", "00111010", "11001001"]


@pytest.mark.parametrize("seed", [7, -1, 2**63 + 5, torch.tensor(7), torch.tensor([[1, 2**40, -3]])], ids=str)
def test_backends_share_the_mask(seed):
    assert torch.equal(kernel_mask(2, 3, 130, dropout=0.4, seed=seed), kept_weights((2, 3, 130, 130), 0.4, seed))


def test_equal_seed_values_share_a_mask():
    kept = kernel_mask(2, 3, 40, dropout=0.5, seed=torch.tensor([4, 9, 4], dtype=torch.int32))
    assert torch.equal(kept[0], kept[1])
    assert torch.equal(kept[:, 0], kept[:, 2])
    assert not torch.equal(kept[:, 0], kept[:, 1])


def test_all_64_bits_of_a_seed_count():
    assert not torch.equal(*(kernel_mask(1, 1, 40, dropout=0.5, seed=seed) for seed in (1, 1 + 2**32)))


@pytest.mark.parametrize(("convert", "reseed"), [(torch.clone, torch.manual_seed), (np.asarray, np.random.seed)])
def test_no_seed_draws_from_the_frameworks_generator(convert, reseed):
    inputs = [convert(x) for x in qkv()]
    reseed(3)
    first, second = (heedful.attention(*inputs, dropout=0.5) for _ in range(2))
    reseed(3)
    assert (heedful.attention(*inputs, dropout=0.5) == first).all()
    assert (first != second).any()


def test_the_generator_is_untouched_without_dropout():
    inputs, state = qkv(), torch.get_rng_state()
    heedful.attention(*inputs)
    heedful.explain(*inputs, dropout=0.5)
    assert torch.equal(torch.get_rng_state(), state)


# Each is linear in v, of shape (1, 16, 2, 8).
DROPPING = {
    "dense": lambda q, v: heedful.attention(q, q, v, dropout=0.5, layout="blhd"),
    "packed": lambda q, v: heedful.varlen_attention(q[0], q[0], v[0], torch.tensor([0, 6, 16]), dropout=0.5)[None],
    "neighborhood": lambda q, v: heedful.neighborhood_attention(q, q, v, 5, dropout=0.5),
    "mapped": lambda q, v: torch.vmap(DROPPING["dense"], randomness="different")(q, v),
    "reference": lambda q, v: heedful.attention(q, q, v, dropout=0.5, layout="blhd", backend="reference"),
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("kind", "compiler", "budget", "checkpointed"),
    [
        *[(kind, "aot_eager_decomp_partition", 0, False) for kind in DROPPING],
        ("dense", "aot_eager_decomp_partition", 0, True),
        ("dense", "aot_eager", 1, True),
        ("dense", "inductor", 0, False),
        *[
            pytest.param("dense", "inductor", budget, checkpointed, marks=pytest.mark.exhaustive)
            for budget, checkpointed in [(0, True), (0.01, False), (0.5, False), (1, False), (1, True)]
        ],
    ],
)
def test_a_compiled_backward_pass_has_the_forward_masks(kind, compiler, budget, checkpointed):
    def twice(q, v):
        attend = DROPPING[kind]
        return [checkpoint(attend, q, v, use_reentrant=False) if checkpointed else attend(q, v) for _ in range(2)]

    torch.compiler.reset()
    q, v = torch.randn(1, 16, 2, 8), torch.randn(1, 16, 2, 8, requires_grad=True)
    with partitioner.patch(activation_memory_budget=budget):
        compiled = torch.compile(twice, backend=compiler, fullgraph=True)
        outputs = [*compiled(q, v), *compiled(q, v)]
        loss = sum((out * torch.randn_like(out)).sum() for out in outputs)
        (gradient,) = torch.autograd.grad(loss, v)
    torch.testing.assert_close((gradient * v).sum(), loss, rtol=1e-4, atol=1e-4)  # so for any linear function
    assert len({out.sum().item() for out in outputs}) == 4


def test_dropout_compiles_under_a_budget_with_no_backward_pass():
    torch.compiler.reset()
    q = torch.randn(1, 16, 2, 8)
    with partitioner.patch(activation_memory_budget=0):
        compiled = torch.compile(DROPPING["dense"], backend="aot_eager", fullgraph=True)
        assert not torch.equal(compiled(q, q), compiled(q, q))


@pytest.mark.parametrize(
    "compiler", ["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_a_compiled_backward_pass_has_the_forward_projection(compiler):
    def gradient(layer):
        loss = sum(layer(x).square().sum() for _ in range(3))  # a redraw follows each call
        return torch.autograd.grad(loss, x)

    def make():
        torch.manual_seed(0)
        return PerformerAttention(8, 2, num_features=4, redraw_interval=1)

    torch.compiler.reset()
    x = torch.randn(1, 6, 8, requires_grad=True)
    with partitioner.patch(activation_memory_budget=0):
        found = gradient(torch.compile(make(), backend=compiler, fullgraph=True))
    torch.testing.assert_close(found, gradient(make()), rtol=1e-4, atol=1e-4)
