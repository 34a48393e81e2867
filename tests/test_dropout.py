import numpy as np
import pytest
import torch
from oracle import kept_weights, qkv

import heedful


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
