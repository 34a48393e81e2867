"""The CPU's kernels for small windows."""

import math

import pytest
import torch
from oracles.attention import results
from oracles.neighborhood import TRAINED, check, maps, rpb_for

import heedful
from heedful._cpu.runtime import launch
from heedful._ops.neighborhood.cpu import plan, tilings

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.fixture(autouse=True)
def only_in_quads(monkeypatch):
    """Whatever they would cost on this processor."""

    def choose(windows, group, dims, may_use_quads):
        assert may_use_quads
        return min(tilings._in_quads(windows, group, dims))[1]

    monkeypatch.setattr(plan, "choose_tiling", choose)
    launch._image.cache_clear()
    yield
    launch._image.cache_clear()


def with_lse(**arguments):
    return heedful.neighborhood_attention(**arguments, return_lse=True)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize(
    ("lengths", "kernels", "options"),
    [
        ((1,), (1,), {}),
        ((203,), (9,), {"causal": True}),
        ((131,), (4,), {"dilation": 3}),
        ((15, 150), (7, 7), {}),
        ((23, 9), (4, 3), {"dilation": (2, 3), "causal": (False, True)}),
        ((5, 5), (5, 5), {}),
        ((5, 11, 7), (3, 5, 2), {"causal": (True, False, False)}),
        ((7, 8, 13), (3, 3, 3), {"dilation": (2, 1, 3)}),
    ],
)
def test_windows_with_rpb(lengths, kernels, options, threads):
    heedful.set_num_threads(threads)
    check(*maps(*lengths, batch=1, heads=2), kernel_size=kernels, rpb=rpb_for(2, kernels), **options)


@pytest.mark.parametrize(
    ("heads", "dim", "value_dim", "dtype"),
    [(2, 32, 64, torch.float32), (4, 19, 40, torch.bfloat16), (6, 48, 3, torch.float16), (8, 1, 1, torch.float32)],
)
def test_groups_sizes_and_dtypes(heads, dim, value_dim, dtype):
    inputs = maps(9, 10, heads=heads, kv_heads=2, dim=dim, value_dim=value_dim, dtype=dtype)
    check(*inputs, kernel_size=3, rpb=rpb_for(heads, (3, 3)))


def test_bands_thinner_than_the_window(monkeypatch):
    monkeypatch.setattr(plan, "FLOPS_PER_LAUNCH", 1)
    heedful.set_num_threads(7)
    check(*maps(11, 37, batch=1, heads=1, dim=4), kernel_size=(3, 7), rpb=rpb_for(1, (3, 7)))


def test_nan_stays_in_its_own_sample():
    """A box keeps the rows that the one before it staged, unless that belonged to another problem."""
    heedful.set_num_threads(1)
    inputs, options = maps(3, 13, batch=3, heads=1), {"kernel_size": 3}
    clean = results(with_lse, *inputs, options, trained=TRAINED)
    for x in inputs:
        x[1] = math.nan
    for name, found in results(with_lse, *inputs, options, trained=TRAINED).items():
        assert torch.equal(found[::2], clean[name][::2]), name


def test_a_row_that_rpb_hides_wholly_gives_zeros():
    options = {"kernel_size": 3, "rpb": torch.full((2, 5, 5), -math.inf)}
    found = results(with_lse, *maps(6, 7, heads=2), options, trained=TRAINED)
    assert (found.pop("lse") == -math.inf).all()
    assert not any(x.any() for x in found.values())
