"""The check and the timing before a Triton variant's first call, and falling back inside a compiled graph."""

from unittest import mock

import pytest
import torch
from gpu_bridge import DEVICE, prepare_interpreter
from gpu_calls import calls

import heedful
from heedful._frameworks import framework_of
from heedful._frameworks.torch import first_use, gpu, gpu_verdicts, tuning
from heedful._gpu import devices, samples, trust
from heedful._ops import dispatch
from heedful._ops.attention.options import dense_call
from heedful.distributed._blocks import block_gradients, block_results

launch = pytest.importorskip("heedful._gpu.launch")
plan = pytest.importorskip("heedful._ops.attention.triton.plan")
warns = pytest.mark.filterwarnings("always:heedful is falling back")


def as_a_new_process():
    for memory in trust.trusted, gpu._failures, tuning._chosen, tuning._unanswered:
        memory.clear()


@pytest.fixture(autouse=True)
def stored(monkeypatch):
    """The verdicts, which stay out of the real cache. The interpreter is examined as a GPU would be."""
    if DEVICE == "cpu":
        prepare_interpreter()
    kept = {}
    monkeypatch.setattr(gpu_verdicts, "cache", mock.Mock(read=kept.get, write=kept.__setitem__))
    monkeypatch.setattr(devices, "can_wait_for", lambda device: not devices.is_capturing(device))
    monkeypatch.setattr(dispatch, "BACKENDS", {name: text for name, text in dispatch.BACKENDS.items() if name != "cpu"})
    monkeypatch.setenv("HEEDFUL_GPU_TUNING", "0")
    as_a_new_process()
    yield kept
    as_a_new_process()


@pytest.fixture
def small_samples(monkeypatch):
    """The interpreter takes seconds for the real ones."""

    def sample(call, infers=False):
        return call._replace(**{name: getattr(call, name).detach().cpu() for name in "qkv"})

    monkeypatch.setattr(plan, "checked_sample", sample)
    monkeypatch.setattr(plan, "timed_sample", sample)


def rows():
    return [torch.randn(1, 20, 2, 16).to(DEVICE).requires_grad_() for _ in range(3)]


def attend(*inputs, **options):
    return heedful.attention(*inputs, softcap=3.0, layout="blhd", **options)


def with_gradients(function, inputs, **options):
    out = function(*inputs, **options)
    return out, torch.autograd.grad(out.sin().sum(), inputs)


def spoil(monkeypatch, kernel, result, factor):
    def start(function, job, *arguments, start=launch._start):
        start(function, job, *arguments)
        if function.__name__ == kernel:
            getattr(job, result).pointer.mul_(factor)

    monkeypatch.setattr(launch, "_start", start)


def examine_only(path, call, request, run):
    path._examine(call, request)
    with trust.trial(), mock.patch.object(launch, "_start"):
        return run()


@pytest.mark.one_in(20 if DEVICE == "cpu" else 1)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", calls(torch.float32, 16, "meta"))
def test_right_kernels_pass_with_room_to_spare(kind, dtype, stored, monkeypatch):
    shares, share_of = [], first_use.error_share
    monkeypatch.setattr(first_use, "error_share", lambda *pair: shares.append(share_of(*pair)) or shares[-1])
    if DEVICE == "cpu":  # one head is all that the interpreter has time for
        monkeypatch.setattr(samples, "head_counts", lambda *_: {"heads": 1, "kv_heads": 1})
        monkeypatch.setattr(first_use.CheckedPath, "_first_use", examine_only)
    out = calls(dtype, 16, DEVICE, length=48)[kind]()
    if out.requires_grad:
        out.backward(torch.ones_like(out))
    assert set(stored.values()) == {b"agrees"}
    assert max(shares) < first_use._TOLERANCES[dtype] / 2


@warns
@pytest.mark.usefixtures("small_samples")
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("kernel", "result", "factor", "words"),
    [
        ("attention_forward", "out", 1.1, "out is off by"),
        ("attention_backward_keys", "d_v", torch.nan, "the gradient of v is off by"),
    ],
)
def test_a_wrong_kernel_warns_and_falls_back(kernel, result, factor, words, compiles, monkeypatch):
    inputs, function = rows(), torch.compile(attend, fullgraph=True, backend="aot_eager") if compiles else attend
    expected = with_gradients(attend, inputs, backend="reference")
    spoil(monkeypatch, kernel, result, factor)
    with pytest.warns(heedful.FallbackWarning) as caught:
        found = [with_gradients(function, inputs) for _ in range(2)]
    torch.testing.assert_close(found, [expected] * 2, atol=1e-5, rtol=0)
    assert [words in str(each.message) for each in caught if "falling back" in str(each.message)] == [True]
    assert found[0][0].is_contiguous()


@warns
@pytest.mark.usefixtures("small_samples")
def test_a_rings_block_that_falls_back_keeps_its_share_of_the_softmax(monkeypatch):
    q, k, v = inputs = rows()
    out, (_, d_k, _) = with_gradients(attend, inputs, backend="reference")
    whole = dense_call(framework_of(q), q.detach(), k.detach(), v.detach(), softcap=3.0, layout="blhd")
    whole = whole._replace(heads_last=False)
    stats, out = block_results(whole, "reference")[1], out.detach().transpose(1, 2)
    half = whole._replace(k=whole.k[..., :10, :], v=whole.v[..., :10, :])
    spoil(monkeypatch, "attention_backward_keys", "d_v", torch.nan)
    with pytest.warns(heedful.FallbackWarning):
        found = block_gradients(half, None, (out, stats, out.cos(), torch.zeros_like(stats[..., :1])), ())
    torch.testing.assert_close(found["k"].transpose(1, 2), d_k[:, :10], atol=1e-5, rtol=0)


@warns
@pytest.mark.usefixtures("small_samples")
def test_a_failure_is_kept_for_other_processes(monkeypatch):
    spoil(monkeypatch, "attention_forward", "out", 0.0)
    for launches in 1, 0:
        as_a_new_process()
        with mock.patch.object(launch, "_start", wraps=launch._start) as start, pytest.warns(heedful.FallbackWarning):
            attend(*rows())
        assert start.call_count == launches


@pytest.mark.usefixtures("small_samples")
def test_a_pass_is_kept_and_the_check_leaves_no_trace():
    inputs, generator = rows(), torch.get_rng_state()
    for launches in 3, 2:
        as_a_new_process()
        with mock.patch.object(launch, "_start", wraps=launch._start) as start, torch.inference_mode():
            attend(*inputs), attend(*inputs)
        assert start.call_count == launches
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.usefixtures("small_samples")
def test_a_captured_variant_is_examined_later(stored):
    with mock.patch.object(devices, "is_capturing", return_value=True):
        attend(*rows())
    assert not stored
    attend(*rows())
    assert list(stored.values()) == [b"agrees"]


@pytest.mark.usefixtures("small_samples")
def test_the_fastest_tiling_that_compiles_is_kept(monkeypatch):
    def start(function, job, *arguments, start=launch._start):
        if job.other.value == 64:
            raise RuntimeError("PassManager::run failed")
        widths.append(job.other.value)
        start(function, job, *arguments)

    widths = []
    monkeypatch.delenv("HEEDFUL_GPU_TUNING")
    monkeypatch.setattr(plan.tilings, "candidates", lambda *_: [launch.Tiling(16, n, 4, 1) for n in (16, 64, 32)])
    monkeypatch.setattr(launch, "_start", start)
    monkeypatch.setattr(tuning, "milliseconds", lambda run: 1 / widths[-1])
    attend(*rows())
    assert widths == [16, 32, 32, 32, 32]  # the two that are timed, the timed sample, the checked one, and the call
    as_a_new_process()
    attend(*rows())
    assert widths[5:] == [32]


@pytest.mark.usefixtures("small_samples")
def test_a_timing_that_fails_leaves_the_default_tiling(stored, monkeypatch):
    monkeypatch.delenv("HEEDFUL_GPU_TUNING")
    monkeypatch.setattr(plan.tilings, "candidates", lambda *_: [launch.Tiling(16, n, 4, 1) for n in (16, 32)])
    monkeypatch.setattr(tuning, "milliseconds", mock.Mock(side_effect=RuntimeError("no events")))
    inputs = rows()
    with pytest.warns(UserWarning, match="could not time.*no events"):
        found = attend(*inputs)
    torch.testing.assert_close(found, attend(*inputs, backend="reference"), atol=1e-5, rtol=0)
    assert list(stored.values()) == [b"agrees"]


@pytest.mark.parametrize("kind", ["causal", "packed", "options"])
def test_the_timed_sample_needs_the_calls_own_kernel(kind, monkeypatch):
    monkeypatch.setattr(devices, "can_wait_for", lambda device: False)
    with (
        mock.patch.object(launch, "_start") as start,
        mock.patch.object(plan, "forward", wraps=plan.forward) as forward,
    ):
        calls(torch.bfloat16, 16, DEVICE, length=48)[kind]()
        call, wanted = forward.call_args.args
        sample = plan.timed_sample(call)
        plan.forward(sample._make(x.to(DEVICE) if torch.is_tensor(x) else x for x in sample), wanted)
    assert start.call_args_list[0].args[4] == start.call_args_list[1].args[4]
    assert start.call_args.args[3] >= 256


@pytest.mark.skipif(DEVICE == "cpu", reason="it needs a GPU")
def test_tilings_are_timed_on_the_gpu(stored, monkeypatch):
    monkeypatch.delenv("HEEDFUL_GPU_TUNING")
    calls(torch.bfloat16, 64, DEVICE, length=48)["softcap"]().sum().backward()
    assert sorted(answer.isdigit() for answer in stored.values()) == [False] * 2 + [True] * 3
