"""The Triton backend beyond the shared suite: dispatch, falling back, transforms and limits."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
from gpu_bridge import DEVICE, prepare_interpreter
from oracles.attention import check, qkv
from oracles.linear import check as check_linear
from oracles.linear import map_options
from oracles.neighborhood import check as check_neighborhood
from oracles.neighborhood import maps, rpb_for
from torch._subclasses.fake_tensor import FakeTensorMode

import heedful
from heedful._core.values import RULES
from heedful._frameworks.torch import gpu
from heedful._gpu import devices
from heedful._ops import dispatch
from heedful._tools.bench import gpu as gpu_cases
from heedful._tools.bench.runner import run_case

launch = pytest.importorskip("heedful._gpu.launch")
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="it needs a GPU")
bridged = pytest.mark.parametrize("backend", ["triton"])


@pytest.fixture(autouse=True)
def no_failures_yet():
    if DEVICE == "cpu":
        prepare_interpreter()
    yield
    gpu._failures.clear()


@pytest.fixture
def triton_first(monkeypatch):
    """On a copy: a key that is deleted and restored comes back last, and the order is the preference."""
    monkeypatch.setattr(dispatch, "BACKENDS", {name: text for name, text in dispatch.BACKENDS.items() if name != "cpu"})


def placed(**sizes):
    return [x.to(DEVICE).requires_grad_() for x in qkv(**{"batch": (1,), "heads": 1, "queries": 20} | sizes)]


@pytest.mark.parametrize(
    ("sizes", "options", "backend", "words"),
    [
        ({}, {}, "native", "made for plain calls"),
        ({"kv_heads": 2}, {"causal": True, "dropout": 0.1}, "native", "made for plain calls"),
        ({"queries": 1, "keys": 50}, {"causal": True}, "native", "made for plain calls"),
        ({"queries": 5, "keys": 50}, {"causal": True}, "triton", "dense mask"),
        ({}, {"window": (9, 0)}, "triton", "dense mask"),
        ({}, {"softcap": 9.0}, "triton", "cannot serve softcap"),
        ({}, {"dropout": 1.0}, "triton", "cannot serve a dropout of 1"),
        ({}, {"return_lse": True}, "triton", "cannot serve return_lse"),
        ({"dim": 19}, {}, "triton", "no fused kernel for these heads"),
        ({"kv_heads": 2, "dtype": torch.float32}, {}, "triton", "no fused kernel for these heads"),
        ({"batch": (70_000,), "queries": 1}, {}, "triton", "not 'native'"),
        ({"dtype": torch.float64}, {}, "reference", "Triton kernels do not compute in float64"),
    ],
)
def test_dispatch_on_a_gpu(sizes, options, backend, words, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    rows = qkv(**{"dtype": torch.float16} | sizes)
    with FakeTensorMode():
        explanation = heedful.explain(*(torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in rows), **options)
    assert explanation.backend == backend
    assert words in str(explanation)


@pytest.mark.parametrize(
    ("dtype", "queries", "causal", "winner"),
    [
        (torch.float32, 100, False, "native"),
        (torch.float32, 100, True, "triton"),
        (torch.float32, 1, False, "triton"),
        (torch.float16, 100, False, "triton"),
    ],
)
def test_sdpa_gets_plain_float32_padding(dtype, queries, causal, winner, monkeypatch):
    monkeypatch.setattr(dispatch, "BACKENDS", {"triton": ""} | dispatch.BACKENDS)
    q, k = (torch.ones(2, 4, length, 64, dtype=dtype, device=DEVICE) for length in (queries, 100))
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        assert heedful.explain(q, k, k, key_mask=k[:, 0, :, 0] > 0, causal=causal).backend == winner


@pytest.mark.parametrize(("stride", "offset", "backend"), [(72, 8, "native"), (65, 0, "triton"), (72, 1, "triton")])
def test_sdpa_gets_only_aligned_views(stride, offset, backend, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with FakeTensorMode():
        x = torch.empty(9999, dtype=torch.float16, device="cuda").as_strided(
            (1, 16, 64), (16 * stride, stride, 1), offset
        )
        assert heedful.explain(x, x, x).backend == backend


def test_reasons_for_refusing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "compute capability 8.0" in devices.refusal("cuda", 0)
    with pytest.raises(ValueError, match="on cpu, not a CUDA or ROCm device"):
        heedful.attention(*qkv(), backend="triton")


@pytest.mark.parametrize(("setting", "precision"), [("ieee", "ieee"), ("none", "ieee"), ("tf32", "tf32")])
def test_float32_follows_pytorchs_tf32_setting(setting, precision):
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, setting
    try:
        with mock.patch.object(launch, "_start") as start:
            heedful.attention(*placed(), backend="triton")
            heedful.linear_attention(*placed(), backend="triton")
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
    assert {call.args[1].precision.value for call in start.call_args_list} == {precision}


@pytest.mark.filterwarnings("always:heedful is falling back")
@pytest.mark.parametrize("failing", ["attention_forward", "attention_backward_keys"])
def test_a_kernel_that_does_not_compile_warns_and_falls_back(failing, triton_first, monkeypatch):
    def start(function, *arguments, start=launch._start):
        if function.__name__ == failing:
            raise RuntimeError("PassManager::run failed")
        start(function, *arguments)

    def results(**options):
        out = heedful.attention(*inputs, softcap=3.0, **options)
        return out, torch.autograd.grad(out.sin().sum(), inputs)

    inputs = placed()
    monkeypatch.setattr(launch, "_start", start)
    with pytest.warns(heedful.FallbackWarning) as caught:
        torch.testing.assert_close(results(), results(backend="reference"), atol=1e-5, rtol=0)
    assert f"{failing} does not compile" in str(caught.pop(heedful.FallbackWarning).message)
    assert "PassManager::run failed" in heedful.explain(*inputs, softcap=3.0).reasons["triton"]
    assert heedful.explain(*inputs, window=(1, 1)).backend == "triton"


@pytest.mark.filterwarnings("always:heedful is falling back")
def test_dropout_without_a_seed_falls_back_after_one_attempt(triton_first):
    failing = mock.patch.object(launch, "_start", side_effect=RuntimeError("PassManager::run failed"))
    with failing as start, pytest.warns(heedful.FallbackWarning):
        assert heedful.attention(*placed(), softcap=3.0, dropout=0.5).isfinite().all()
    assert start.call_count == 1


def test_a_tiling_that_does_not_fit_is_tried_with_one_stage():
    too_large = launch.triton.OutOfResources(2, 1, "shared memory")
    with mock.patch.object(launch, "_start", side_effect=[too_large, None]) as start:
        heedful.attention(*placed(), backend="triton")
    assert start.call_args.args[-1] == 1


@bridged
def test_more_programs_than_one_launch_takes(backend, monkeypatch):
    monkeypatch.setattr(launch, "MOST_PROGRAMS", 2)
    check(*qkv((3,), heads=1, queries=5), backend, causal=True)


@bridged
@pytest.mark.parametrize(("dim", "value_dim"), [(300, 3), (7, 130)])
def test_heads_wider_than_a_tile(dim, value_dim, backend):
    inputs = qkv((), 1, queries=40, dim=dim, value_dim=value_dim)
    check(*inputs, backend, scale=torch.tensor(dim**-0.5), bias=torch.randn(1, 40))
    check_linear(
        *inputs, backend, cuts=(39,), causal=True, log_decay=-torch.rand(40) / 9, **map_options("favor", dim, 20)
    )


@needs_gpu
@bridged
@pytest.mark.parametrize("rank", [0, 1, 2])
@pytest.mark.parametrize(
    ("dtype", "dim"),
    [(torch.bfloat16, 128), (torch.float16, 64), (torch.bfloat16, 256), (torch.float32, 64), (torch.float32, 128)],
    ids=str,
)
def test_each_tiling_that_may_be_chosen(dtype, dim, rank, backend, monkeypatch):
    from heedful._ops.attention.triton import tilings

    monkeypatch.setattr(tilings, "candidates", lambda *key, all_of=tilings.candidates: all_of(*key)[: rank + 1][-1:])
    check(*qkv((1,), 2, 1, queries=333, dim=dim, dtype=dtype), backend, causal=True)


@bridged
def test_split_keys(backend):
    inputs = qkv((), 2, 1, queries=2, keys=1100)
    with mock.patch.object(launch, "_start", wraps=launch._start) as start:
        check(
            *inputs, backend, key_mask=torch.arange(1100) > 400, sinks=torch.randn(2), dropout=0.2, seed=1, causal=True
        )
    assert "attention_merge" in {call.args[0].__name__ for call in start.call_args_list}


@bridged
def test_a_small_map_with_every_option(backend):
    _, keys, values = maps(3, batch=1, heads=1)
    options = {"rpb": rpb_for(2, (3, 4)), "extra_keys": keys, "extra_values": values, "dropout": 0.2, "seed": 3}
    options |= {"key_mask": torch.rand(1, 9, 13) < 0.8, "stride": (1, 2), "dilation": (1, 2), "causal": (True, False)}
    check_neighborhood(*maps(9, 13, batch=1, heads=2, kv_heads=1), backend, kernel_size=(3, 4), **options)


@bridged
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((70,), {"kernel_size": 51}),
        ((11, 12), {"kernel_size": (10, 11), "causal": (True, False)}),
        pytest.param((8, 8, 8), {"kernel_size": (6, 8, 6), "stride": (2, 4, 2)}, marks=pytest.mark.exhaustive),
    ],
    ids=["line", "map", "volume"],
)
def test_neighborhoods_with_blocks_that_need_no_hiding(lengths, options, backend, monkeypatch):
    from heedful._ops.attention.triton import job, tilings

    monkeypatch.setattr(tilings, "candidates", lambda *_: [launch.Tiling(16, 16, 4, 1)])
    with mock.patch.object(launch, "_start", wraps=launch._start) as start:
        check_neighborhood(*maps(*lengths, batch=1, heads=3 - min(len(lengths), 2), kv_heads=1), backend, **options)
    assert start.called
    assert all(call.args[1].first_phase == job.WHOLE for call in start.call_args_list)


@bridged
@pytest.mark.parametrize(
    ("name", "keys", "causal", "decays"),
    [
        ("favor", 300, True, True),
        ("elu", 300, True, False),
        ("favor", 100, False, False),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [("favor", 300, True, False), ("relu", 300, True, True), ("elu", 530, False, False)]
        ),
    ],
)
def test_linear_attention_in_pieces(name, keys, causal, decays, backend):
    options = map_options(name, 16, 20) | {"causal": causal, "key_mask": (torch.arange(keys) - 190).abs() > 70}
    if causal:
        options["cuts"] = (10, 290)  # the long part starts from a state, and gives one
    if decays:
        options["log_decay"] = -torch.rand(300) / 50
    with mock.patch.object(launch, "_start", wraps=launch._start) as start:
        check_linear(*qkv((), 1, queries=300, keys=keys, dim=16), backend, **options)
    assert "linear_scan" in {call.args[0].__name__ for call in start.call_args_list}


def test_offsets_past_32_bits():
    rows = torch.randn(1, 5, 16, device=DEVICE).half()
    spread = torch.empty_strided(rows.shape, (0, 2**29 + 16, 1), dtype=rows.dtype, device=DEVICE).copy_(rows)
    for attend in heedful.attention, heedful.linear_attention:
        assert torch.equal(attend(*[spread] * 3, backend="triton"), attend(*[rows] * 3, backend="triton"))


@pytest.mark.parametrize("wild", [[0, 5, 10**9], [-7, 30, 4], [2**62, -(2**62), 3]], ids=str)
def test_boundaries_are_clamped(wild, monkeypatch):
    monkeypatch.setitem(RULES, "rising_boundaries", lambda *arguments: None)  # which sees the interpreter's tensors
    around = torch.full((3000, 1, 16), torch.nan, device=DEVICE)
    q = around[1500:1520].normal_().requires_grad_()
    out = torch.vmap(lambda cu: heedful.varlen_attention(q, q, q, cu, backend="triton"))(
        torch.tensor([wild], device=DEVICE)
    )
    assert out.isfinite().all()
    assert torch.autograd.grad(out.sum(), q)[0].isfinite().all()


@pytest.mark.one_in(2)
def test_compile_and_vmap_of_grad():
    def loss(q, k, v, backend="triton"):
        shared = {"causal": True, "backend": backend}
        return (heedful.attention(q, k, v, **shared) * heedful.linear_attention(q, k, v, **shared)).sum()

    inputs = placed(batch=(2,))
    expected = torch.autograd.grad(loss(*inputs, "reference"), inputs)
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for found in torch.autograd.grad(compiled(*inputs), inputs), torch.vmap(torch.func.grad(loss, (0, 1, 2)))(*inputs):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_sum_in_no_fixed_order_is_refused_in_deterministic_mode():
    bias = torch.zeros(1, 20, device=DEVICE, requires_grad=True)
    out = heedful.attention(*placed(), bias=bias, backend="triton")
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="no fixed order"):
            out.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "name", [name for name, case in gpu_cases.CASES.items() if isinstance(case, gpu_cases.GpuCase)]
)
@pytest.mark.usefixtures("uncompiled_peers")
def test_a_benchmark_case_in_miniature(name, monkeypatch):
    case = gpu_cases.CASES[name]
    case = dataclasses.replace(case, shape=(1, 2, 36, 16), span=min(case.span, 4))
    monkeypatch.setattr(heedful._tools.bench.runner, "interleaved", lambda runs, *_: dict.fromkeys(runs, (1.0,)))
    report = run_case(name, case, 1, True, bool, torch.device(DEVICE))
    statuses = [entry["status"] for entry in report["contenders"].values()]
    assert statuses[0] == "ok"
    assert "disagrees" not in statuses


@needs_gpu
def test_calls_do_not_wait_for_the_gpu_and_can_be_captured():
    def step():
        maps = [x.transpose(1, 2) for x in inputs]
        outs = [
            heedful.attention(*inputs, window=(9, 0), dropout=0.1, seed=1),
            heedful.varlen_attention(*(x[0] for x in maps), bounds),
            heedful.linear_attention(*inputs, causal=True, feature_map="favor", projection=projection),
            heedful.neighborhood_attention(*maps, 5),
        ]
        return torch.autograd.grad(sum(out.float().sin().sum() for out in outs), inputs)

    projection = torch.from_numpy(heedful.random_projection(64, 32)).cuda()
    graph, bounds, stream = torch.cuda.CUDAGraph(), torch.tensor([0, 7, 20]).cuda(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        inputs = placed(dtype=torch.bfloat16)
        expected = step()
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    graph.replay()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_an_accelerated_model(dtype, triton_first):
    import transformers

    sizes = {"hidden_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 32}
    model = transformers.BertModel(transformers.BertConfig(**sizes, vocab_size=9)).to(DEVICE, dtype).eval()
    ids, real = torch.randint(9, (2, 20), device=DEVICE), (torch.arange(20) < torch.tensor([[20], [6]])).to(DEVICE)
    with mock.patch.object(launch, "_start", wraps=launch._start) as start:
        found = heedful.accelerate(copy.deepcopy(model), padding="skip")(ids, real)[0]
    torch.testing.assert_close(
        found[real], model(ids, real)[0][real], atol=1e-4 if dtype.itemsize == 4 else 1e-2, rtol=0
    )
    if DEVICE == "cpu":
        assert start.call_args.args[1].q_length == 26
    elif not torch.version.hip:  # PyTorch's own kernels serve both
        assert not start.called
