"""Paged attention against the dense formula on each sample's own keys."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from fuzz import guarded
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax_bridge import to_jax, to_torch
from oracles.attention import BACKENDS, assert_accurate
from oracles.packed import bounds, one_at_a_time
from torch.testing import assert_close

import heedful
from heedful._ops.paged import api

JUNK = 2**31 - 1
each_backend = pytest.mark.parametrize("backend", BACKENDS)
# With 4 key/value heads: the queries and query heads that reach each CPU kernel.
KERNELS = {"one row": (1, 4), "few rows": (2, 12), "many rows": (37, 8)}
each_kernel = pytest.mark.parametrize("kernel", KERNELS)


def cache(lengths, page_size=16, kv_heads=4, dim=32, value_dim=None, dtype=torch.float32):
    """Shuffled pages, their table and the lengths. All that lies past a length is NaN or a wild index."""
    counts = [-(-length // page_size) for length in lengths]
    k, v = (torch.full((sum(counts) + 2, page_size, kv_heads, size), math.nan) for size in (dim, value_dim or dim))
    table = torch.full((len(lengths), max(counts, default=0) + 1), JUNK, dtype=torch.int32)
    table[::2], order = -JUNK, torch.randperm(len(k)).split([*counts, 2])
    for sample, length in enumerate(lengths):
        table[sample, : counts[sample]], key = order[sample], torch.arange(length)
        for pages in k, v:
            pages[order[sample][key // page_size], key % page_size] = torch.randn(length, *pages.shape[2:])
    return k.to(dtype), v.to(dtype), table, torch.tensor(lengths, dtype=torch.int32)


def inputs(kernel, lengths=(70, 0, 33), **sizes):
    k, *rest = cache(lengths, **sizes)
    return torch.randn(len(lengths), *KERNELS[kernel], k.shape[-1]).to(k.dtype), k, *rest


def dense(dtype, q, k, v, table, lengths, cu_seqlens_q=None, causal=True, **options):
    size, lengths = k.shape[1], lengths.tolist()
    k, v = (
        torch.cat([pages[row[: -(-n // size)].long()].flatten(0, 1)[:n] for row, n in zip(table, lengths, strict=True)])
        for pages in (k, v)
    )
    cu_q = bounds([q.shape[1]] * len(q)) if cu_seqlens_q is None else cu_seqlens_q
    rows = (x.to(dtype) for x in (q.flatten(0, -3), k, v))
    out, lse = one_at_a_time(*rows, cu_q.tolist(), bounds(lengths).tolist(), causal=causal, **options)
    if cu_seqlens_q is None:
        return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)
    return out, lse


def check(*arguments, backend=None, **options):
    dtype = arguments[0].dtype
    found = heedful.paged_attention(*arguments, **options, return_lse=True, backend=backend)
    assert found[0].dtype == dtype
    exact, naive = dense(torch.float64, *arguments, **options), dense(dtype, *arguments, **options)
    for name, *results in zip(("out", "lse"), found, exact, naive, strict=True):
        assert_accurate(name, *results, dtype, terms=1.0)
    if backend in (None, "cpu"):  # without `lse`, the bind cache serves it
        assert torch.equal(heedful.paged_attention(*arguments, **options), found[0])


@each_backend
@each_kernel
@pytest.mark.parametrize("page_size", [1, 7, 16, 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_page_size_and_dtype(dtype, page_size, kernel, backend, kernels, poisoned_memory):
    check(*inputs(kernel, (300, 0, 1, 97, 32), page_size=page_size, dtype=dtype), backend=backend)
    if backend == "cpu":
        assert len(kernels) == 2
        assert all(
            name.startswith("attention_forward" if kernel == "many rows" else "attention_decode") for name in kernels
        )


OPTIONS = {
    "not causal": lambda heads: {"causal": False},
    "window": lambda heads: {"window": (20, 0)},
    "two-sided window": lambda heads: {"causal": False, "window": (3, 1)},
    "scale": lambda heads: {"scale": -0.4},
    "scales": lambda heads: {"scale": torch.rand(heads)},
    "softcap": lambda heads: {"softcap": 1.5},
    "alibi": lambda heads: {"alibi": torch.rand(heads)},
    "alibi for each sample": lambda heads: {"alibi": torch.rand(3, heads), "causal": False},
    "sinks": lambda heads: {"sinks": torch.randn(heads)},
}


@each_backend
@each_kernel
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("is_packed", [False, True])
def test_each_option(is_packed, option, kernel, backend):
    (q, *rest), options = inputs(kernel, page_size=7), OPTIONS[option](KERNELS[kernel][1])
    if is_packed:
        q, options["cu_seqlens_q"] = q.flatten(0, 1), bounds([q.shape[1], 1, q.shape[1] - 1])
    check(q, *rest, backend=backend, **options)


@each_backend
@pytest.mark.parametrize("queries", [[1, 0, 1, 1], [2, 1, 0, 4], [130, 1, 3, 0], [0, 0, 0, 0]])
def test_packed_queries_with_empty_samples_and_spare_rows(queries, backend, poisoned_memory):
    q = torch.randn(sum(queries) + 2, 4, 32)
    check(
        q,
        *cache([150, 40, 0, 3], kv_heads=4 if max(queries) == 1 else 2),
        cu_seqlens_q=bounds(queries),
        backend=backend,
    )


@each_kernel
@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_long_samples_are_split_and_repeat_their_bits(backend, threads, kernel):
    heedful.set_num_threads(threads)
    q, *rest = inputs(kernel, (2100, 5), dim=16)
    options = {} if kernel == "one row" else {"sinks": torch.randn(q.shape[2])}
    check(q[:, :7], *rest, backend=backend, **options)


def heads_first(pages):
    return pages.transpose(1, 2).contiguous().transpose(1, 2)


STRIDES = {
    "heads first": heads_first,
    "interleaved": lambda pages: torch.stack([pages, pages * math.nan], 1)[:, 0],
    "columns apart": lambda pages: pages.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
}


@each_kernel
@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("strides", STRIDES)
@pytest.mark.parametrize(("dim", "value_dim", "dtype"), [(64, 32, torch.float32), (17, 5, torch.bfloat16)])
def test_any_strides_and_head_sizes(dim, value_dim, dtype, strides, backend, kernel):
    q, k, v, table, lengths = inputs(kernel, dim=dim, value_dim=value_dim, dtype=dtype)
    table, lengths = table.long().T.contiguous().T, lengths.repeat_interleave(2)[::2]
    check(heads_first(q), guarded(STRIDES[strides](k), True), guarded(v, False), table, lengths, backend=backend)


@each_backend
@each_kernel
def test_samples_share_pages(kernel, backend):
    q, k, v, table, lengths = inputs(kernel, (70, 40, 33))
    table[1, :2], table[2] = table[0, :2], table[0]
    check(q, k, v, table, lengths.to(torch.uint8), backend=backend)


@each_backend
def test_nothing_to_attend_to(backend):
    q, k, v, table, lengths = inputs("few rows", (0, 0))
    for arguments in (k[:0], v[:0], table), (k, v, table[:, :0]):
        out, lse = heedful.paged_attention(q, *arguments, lengths, return_lse=True, backend=backend)
        assert torch.equal(out, torch.zeros_like(q))
        assert (lse == -math.inf).all()
    assert heedful.paged_attention(q[:0], k, v, table[:0], lengths[:0], backend=backend).shape == (0, 2, 12, 32)
    assert heedful.paged_attention(q[:, :0], k, v, table, lengths, backend=backend).shape == (2, 0, 12, 32)


@each_kernel
def test_numpy_and_eager_jax(kernel):
    arguments = inputs(kernel)
    expected = heedful.paged_attention(*arguments)
    q, k, v, table, lengths = (x.numpy() for x in arguments)
    assert_close(torch.from_numpy(heedful.paged_attention(q, k, v, table, lengths)), expected)
    backwards = np.where(abs(table) == JUNK, table, len(k) - 1 - table)
    assert_close(torch.from_numpy(heedful.paged_attention(q, k[::-1], v[::-1], backwards, lengths)), expected)
    assert_close(to_torch(heedful.paged_attention(*map(jnp.asarray, (q, k, v)), table, lengths)), expected)


def test_the_cache_is_not_copied():
    q, k, v, table, lengths = inputs("many rows", (2000, 900))
    with torch.profiler.profile(profile_memory=True) as profile:
        heedful.paged_attention(q, k, v, table, lengths)
    assert q.nbytes <= max(event.cpu_memory_usage for event in profile.events()) < k.nbytes // 8
    compiled = jax.jit(heedful.paged_attention).lower(*map(to_jax, (q, k, v, table, lengths))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < k.nbytes // 8


def test_a_warm_call_skips_the_checks_of_types_but_not_of_values(monkeypatch):
    q, k, v, table, lengths = inputs("one row", (70, 20))
    heedful.paged_attention(q, k, v, table, lengths - 1)
    monkeypatch.setattr(api, "paged_call", None)
    assert_close(heedful.paged_attention(q, k, v, table, lengths), dense(q.dtype, q, k, v, table, lengths)[0])
    table[1, 1] = len(k)
    with pytest.raises(ValueError, match=r"page_table must .* at \[1, 1\]"):
        heedful.paged_attention(q, k, v, table, lengths)


def changed(array, index, value):
    array = array.clone()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda x: {"page_table": changed(x["page_table"], (0, 4), 10)},
            ValueError,
            "page_table must hold .* 10 pages",
        ),
        (lambda x: {"page_table": changed(x["page_table"], (2, 0), -1)}, ValueError, r"page_table .* -1 at \[2, 0\]"),
        (lambda x: {"key_lengths": changed(x["key_lengths"], 1, -1)}, ValueError, "key_lengths must be from 0 to 96"),
        (lambda x: {"key_lengths": changed(x["key_lengths"], 1, 97)}, ValueError, "key_lengths .* 97 for sample 1"),
        (lambda x: {"page_table": x["page_table"][:2]}, ValueError, "page_table must have shape"),
        (lambda x: {"page_table": x["page_table"].float()}, TypeError, "page_table must be an array of integers"),
        (lambda x: {"key_lengths": [70, 0, 33]}, TypeError, "key_lengths must be a PyTorch tensor"),
        (lambda x: {"key_lengths": x["key_lengths"][:, None]}, ValueError, "key_lengths must have shape"),
        (lambda x: {"q": x["q"][0]}, ValueError, "q must be .* with cu_seqlens_q"),
        (lambda x: {"q": x["q"][:, :, :5]}, ValueError, "divide that in q"),
        (lambda x: {"q": x["q"].half()}, TypeError, "same dtype"),
        (lambda x: {"v_pages": x["v_pages"][1:]}, ValueError, "k_pages and v_pages must be"),
        (lambda x: {"k_pages": x["k_pages"][..., :8]}, ValueError, "same head size"),
        (lambda x: {"k_pages": x["k_pages"][:, :0], "v_pages": x["v_pages"][:, :0]}, ValueError, "page size"),
        (lambda x: {"q": x["q"][0], "cu_seqlens_q": torch.tensor([0, 1, 2, 3])}, ValueError, "cu_seqlens_q must end"),
        (lambda x: {"q": x["q"][0], "cu_seqlens_q": torch.tensor([0, 2])}, ValueError, "B = 1 samples"),
        (lambda x: {"window": 3}, TypeError, "window must be a pair"),
        (lambda x: {"backend": "native"}, ValueError, "backend='native' cannot serve"),
        (lambda x: {"q": x["q"].requires_grad_()}, ValueError, "no gradients, but q requires one"),
        (lambda x: {"v_pages": x["v_pages"].requires_grad_()}, ValueError, "no gradients, but v_pages"),
        (lambda x: {"sinks": torch.ones(12, requires_grad=True)}, ValueError, "no gradients, but sinks"),
    ],
)
def test_bad_input_is_refused_by_name(change, error, message, kernels):
    arguments = dict(zip(("q", "k_pages", "v_pages", "page_table", "key_lengths"), inputs("few rows"), strict=True))
    with pytest.raises(error, match=message):
        heedful.paged_attention(**arguments | change(arguments))
    assert not kernels


def test_no_way_of_asking_gives_a_gradient():
    q, *rest = inputs("few rows")
    with pytest.raises(ValueError, match="no gradients"):
        jax.grad(lambda q: heedful.paged_attention(q, *map(to_jax, rest)).sum())(to_jax(q))
    with pytest.raises(ValueError, match="no gradients"):
        torch.func.grad(lambda q: torch.vmap(lambda q: heedful.paged_attention(q, *rest))(q).sum())(q[None])
    expected = heedful.paged_attention(q, *rest)
    weight = torch.func.grad(lambda weight: (weight * heedful.paged_attention(q, *rest)).sum())(q)
    assert_close(weight, expected)
    with torch.no_grad():
        assert torch.equal(heedful.paged_attention(q.requires_grad_(), *rest), expected)


@each_kernel
@pytest.mark.parametrize("backend", ["cpu", "jax-cpu", "jax-xla", "triton"])
def test_unchecked_values_are_clamped(backend, kernel, monkeypatch):
    q, (k, v) = torch.randn(3, *KERNELS[kernel], 32), torch.randn(2, 5, 16, 4, 32)
    table, lengths = torch.tensor([[JUNK, 1], [-JUNK, 5], [2, 3]]), torch.tensor([20, JUNK, -4])
    expected = dense(q.dtype, q, k, v, table.clamp(0, 4), lengths.clamp(0, 32))[0]
    for module in "api", "options":  # as under jax.jit, or on a GPU
        monkeypatch.setattr(f"heedful._ops.paged.{module}.check_values", lambda *arguments: 0)
    k, v, table = (guarded(x, True) for x in (k, v, table))
    assert_close(heedful.paged_attention(q, k, v, table, lengths, return_lse=True, backend=backend)[0], expected)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("is_packed", [False, True])
def test_torch_compile_with_changing_sizes(is_packed):
    compiled = torch.compile(heedful.paged_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in (70, 0, 33), (5, 130):
        (q, *rest), options = inputs("few rows", lengths), {"window": (40, 0), "return_lse": True}
        if is_packed:
            q, options["cu_seqlens_q"] = q.flatten(0, 1), bounds([2] * len(q))
        assert_close(compiled(q, *rest, **options), heedful.paged_attention(q, *rest, **options))


@pytest.mark.parametrize("mapped", [(0,), (1, 2), (3, 4)], ids=["queries", "caches", "tables"])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("way", ["torch cpu", "torch reference", "jax cpu", "jax xla"])
@pytest.mark.one_in(4)
def test_vmap(way, is_packed, mapped):
    def draw():
        q = torch.randn(6, 4, 8) if is_packed else torch.randn(3, 2, 4, 8)
        return q, *torch.randn(2, 5, 4, 2, 8), torch.randint(5, (3, 4)), torch.randint(17, (3,))

    (framework, backend), first, other = way.split(), draw(), draw()
    second = [other[index] if index in mapped else x for index, x in enumerate(first)]
    stacked = [torch.stack([x, second[index]]) if index in mapped else x for index, x in enumerate(first)]
    axes, cu = tuple(0 if index in mapped else None for index in range(5)), bounds([1, 3, 2]) if is_packed else None
    expected = torch.stack([dense(torch.float32, *each, cu)[0] for each in (first, second)])
    vmap, convert, back = (jax.vmap, to_jax, to_torch) if framework == "jax" else (torch.vmap, *[torch.clone] * 2)
    options = {"cu_seqlens_q": convert(cu) if is_packed else None, "backend": backend}
    found = vmap(lambda *arguments: heedful.paged_attention(*arguments, **options), axes)(*map(convert, stacked))
    assert_close(back(found), expected)


def test_jax_arrays_sharded_by_sample_and_head():
    arguments = inputs("few rows", (70, 33), page_size=4)
    mesh = jax.make_mesh((2, 2), ("samples", "heads"), (AxisType.Explicit,) * 2)
    specs = ("samples", None, "heads"), *[(None, None, "heads")] * 2, ("samples",), ("samples",)
    pairs = zip(arguments, specs, strict=True)
    placed = [jax.device_put(to_jax(x), NamedSharding(mesh, PartitionSpec(*spec))) for x, spec in pairs]
    assert_close(to_torch(jax.jit(heedful.paged_attention)(*placed)), heedful.paged_attention(*arguments))


def test_autocast_casts_the_queries_alone():
    q, *rest = inputs("few rows", dtype=torch.bfloat16)
    expected = heedful.paged_attention(q, *rest)
    with torch.autocast("cpu"):
        assert torch.equal(heedful.paged_attention(q.float(), *rest), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("page_size", [7, 64])
def test_pages_that_samples_share_are_read_once(page_size, dtype, kernels, poisoned_memory):
    k, v, table, lengths = cache([700, 650, 449, 600, 500, 0, 30], page_size, dtype=dtype)
    table[1:3, : 448 // page_size], table[4, : 448 // page_size] = (
        table[0, : 448 // page_size],
        table[3, : 448 // page_size],
    )
    table[1, : 600 // page_size] = table[0, : 600 // page_size]
    check(torch.randn(7, 1, 8, 32).to(dtype), k, v, table, lengths, sinks=torch.randn(8), softcap=4.0)
    assert "find_groups" in kernels
