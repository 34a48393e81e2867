"""On the CPU, the values that an eager call refuses are refused under PyTorch's compilers and transforms too."""

import io

import pytest
import torch

import heedful
from heedful.compat.flash_attn import flash_attn_with_kvcache

ROWS, PAGES = torch.randn(1, 2, 6, 8), torch.randn(4, 3, 2, 8)
PACKED, BETA, REAL = ROWS[0].transpose(0, 1), torch.rand(1, 2, 6), torch.arange(6) < 5
ENDS, TABLE, LENGTHS = torch.tensor([0, 2, 6]), torch.tensor([[0, 1, 99], [3, 2, 1]]), torch.tensor([6, 8])
DECAYS = torch.tensor([-1.0, 0, -2, -1, 0, 7])  # the last is at padding
QUERIES = torch.randn(2, 1, 2, 8)


def linear(**options):
    return heedful.linear_attention(ROWS, ROWS, ROWS, causal=True, **options)


def delta(**options):
    return heedful.delta_attention(ROWS, ROWS, ROWS, BETA, normalize_qk=True, **options)


def paged(table=TABLE, lengths=LENGTHS, q=QUERIES, **options):
    return heedful.paged_attention(q, PAGES, PAGES, table, lengths, **options)


def flash_cache(table):
    new = QUERIES.flip(0)
    return flash_attn_with_kvcache(QUERIES, PAGES.clone(), PAGES.clone(), new, new, cache_seqlens=1, block_table=table)


def varlen(*ends, **options):
    return heedful.varlen_attention(PACKED, PACKED, PACKED, *ends, **options)


# The call, a good value, a bad one, and the words of the error
CASES = {
    "page": (paged, TABLE, TABLE + 1, "page_table must hold indices of the cache's 4 pages, got 4"),
    "page, by the reference": (lambda x: paged(x, backend="reference"), TABLE, TABLE - 1, "page_table must hold"),
    "length": (lambda x: paged(lengths=x), LENGTHS, LENGTHS + 2, "key_lengths must be from 0 to 9"),
    "paged queries": (lambda x: paged(q=PACKED, cu_seqlens_q=x), ENDS, ENDS + 1, "cu_seqlens_q must start at 0"),
    "queries": (varlen, ENDS, ENDS * 2, "cu_seqlens_q must end within the 6"),
    "keys": (lambda x: varlen(ENDS, x), ENDS.int(), torch.tensor([0, 4, 3]).int(), "cu_seqlens_k must never fall"),
    "packed linear": (lambda x: linear(cu_seqlens=x), ENDS, -ENDS, "cu_seqlens must never fall"),
    "packed delta": (lambda x: delta(cu_seqlens=x), ENDS, ENDS * 2, "cu_seqlens must end"),
    "key mask": (lambda x: heedful.attention(ROWS, ROWS, ROWS, key_mask=x), REAL.long(), REAL * 2, "only 0 and 1"),
    "linear decay": (lambda x: linear(log_decay=x, key_mask=REAL), DECAYS, DECAYS + 1, "log_decay must be <= 0"),
    "delta decay": (lambda x: delta(log_decay=x, key_mask=REAL), DECAYS, DECAYS + 1, "log_decay must be <= 0"),
    "channels": (lambda x: delta(channel_log_decay=x), -torch.rand(8), torch.rand(8), "channel_log_decay must be"),
}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, good):
    torch.export.save(torch.export.export(Calling(function), (good,)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def mapped(function, good):
    return lambda x: torch.vmap(torch.vmap(function, -1))(torch.stack([good, x], -1)[None])[0, 1]


def compiled(backend):
    return lambda function, good: torch.compile(Calling(function), backend=backend, fullgraph=True)


WAYS = {
    "vmap": mapped,
    "trace": lambda function, good: torch.jit.trace(Calling(function), good, check_trace=False),
    "functionalize": lambda function, good: torch.func.functionalize(function),
    "aot_eager": compiled("aot_eager"),
    "inductor": compiled("inductor"),
    "export": exported,
}


def assert_checks(way, name):
    function, good, bad, words = CASES[name]
    torch.compiler.reset()
    call = WAYS[way](function, good)
    torch.testing.assert_close(call(good), function(good))
    for each in function, call:
        with pytest.raises(RuntimeError if each is call and way == "trace" else ValueError, match=words):
            each(bad)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("way", ["vmap", "trace", "functionalize"])
def test_transforms_check_values(way, name):
    assert_checks(way, name)


@pytest.mark.one_in(8)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("way", ["aot_eager", "export"])
def test_compilers_check_values(way, name):
    assert_checks(way, name)


@pytest.mark.one_in(12)
@pytest.mark.parametrize("name", CASES)
def test_inductor_checks_values(name):
    assert_checks("inductor", name)


def test_the_flash_attn_stand_in_checks_its_pages_when_compiled():
    call = torch.compile(flash_cache, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(call(TABLE), flash_cache(TABLE))
    with pytest.raises(ValueError, match="block_table must be from 0 to 3"):
        call(TABLE - 1)


def test_a_parameter_is_checked_and_keeps_its_gradient():
    decay = torch.nn.Parameter(-torch.rand(1, 2, 6, 8))
    (expected,) = torch.autograd.grad(delta(channel_log_decay=decay * 1).sum(), decay)
    torch.testing.assert_close(torch.autograd.grad(delta(channel_log_decay=decay).sum(), decay)[0], expected)
    with pytest.raises(ValueError, match="must be <= 0"):
        delta(channel_log_decay=torch.nn.Parameter(-decay))
