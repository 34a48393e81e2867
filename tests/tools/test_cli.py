import dataclasses
import json
import math
import shutil

import pytest
import torch
from processes import run
from typer.testing import CliRunner

from heedful._cpu.products import peak
from heedful._cpu.runtime import cache
from heedful._frameworks.torch.memory import TENSORS
from heedful._ops.linear.cpu import plan as linear_plan
from heedful._ops.neighborhood.cpu import plan as neighborhood_plan
from heedful._tools.bench import (
    catalog,
    embeddings,
    exact,
    generation,
    in_jax,
    long_contexts,
    models,
    other_models,
    peers,
    requests,
    startup,
)
from heedful._tools.cli import app
from heedful._tools.cli.bench_table import print_startup
from heedful._tools.diagnose import checks
from heedful._tools.kernels import all_kernels

WHOLE_MODELS = models.CASES | embeddings.CASES | other_models.CASES | generation.CASES | requests.CASES
WHOLE_MODELS |= {name: case for name, case in long_contexts.CASES.items() if not name.startswith("sparse")}


def invoke(*arguments):
    return CliRunner().invoke(app, list(arguments))


def test_info():
    finished = run("-m", "heedful", "info", "--json")
    facts = json.loads(finished.stdout)
    assert {name for name, backend in facts["backends"].items() if backend["available"]} == {
        "cpu",
        "native",
        "reference",
        "xla",
    }
    assert all(backend["reason"] for backend in facts["backends"].values())
    assert all(word in invoke("info").stdout for word in ("llvmlite", "threads", "cache", "backend triton"))


def test_commands_without_pytorch():
    hide_torch = "import sys; sys.modules['torch'] = None; from heedful._tools.cli import main; main()"
    assert "needs PyTorch" in run("-c", hide_torch, "info").stdout
    finished = run("-c", hide_torch, "bench")
    assert finished.returncode == 1
    assert "pip install" in finished.stderr
    assert "Traceback" not in finished.stderr


@pytest.mark.parametrize("options", [[], ["--causal"]])
def test_a_shape_of_ones_own_beside_every_peer(options):
    result = invoke("bench", "--shape", "1,2,70,16", "--quick", "--json", *options)
    assert "custom" in result.stderr
    (case,) = json.loads(result.stdout)["cases"]
    assert list(case["contenders"]) == ["heedful", "sdpa", "onnxruntime", "openvino"]
    pairs = 70 * 71 / 2 if options else 70 * 70
    for entry in case["contenders"].values():
        assert len(entry["samples"]) == 5
        assert entry["gflops"] * 1e9 * entry["seconds"] == pytest.approx(4 * 16 * 2 * pairs)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", [name for name in catalog.CASES if name not in WHOLE_MODELS | in_jax.CASES])
def test_each_case_agrees_with_its_peers_at_a_small_size(name):
    from heedful._tools.bench.runner import _agreeing

    case = catalog.CASES[name]
    batch, *middle, dim = getattr(case, "shape", (1, 1))
    if name.startswith("sparse"):
        changes = {"shape": (1, 8, 300, dim), "chosen": 20}
    elif name == "growing-cache":
        changes = {"lengths": range(7, 40)}
    elif name.startswith("na"):
        changes = {"shape": (1, *(min(length, 13) for length in middle[:-1]), 2, dim), "kernel": 3}
    else:
        changes = {"shape": (min(batch, 3), middle[0], min(middle[1], 300), dim)}
    small = dataclasses.replace(case, **changes, **{"keys": 100} if getattr(case, "keys", None) else {})
    _, entries = _agreeing(small.prepare(quick=True))
    assert len(entries) > 1
    assert {entry["status"] for entry in entries.values()} == {"ok"}


@pytest.mark.pretrained
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["smol-8k-prefill", "qwen-16k", "linearized-smol-16k", *requests.CASES])
def test_the_cases_of_long_contexts_and_many_requests_run(name):
    from heedful._tools.bench.runner import _agreeing

    case = catalog.CASES[name]
    small = dataclasses.replace(case, length=300) if hasattr(case, "length") else case
    assert [entry["status"] for entry in _agreeing(small.prepare(quick=True))[1].values()] == ["ok", "ok"]


@pytest.mark.parametrize("name", ["jax-vision", "jax-causal-train", "jax-linear-train"])
def test_jax_cases_agree_with_their_peers_at_a_small_size(name):
    from heedful._tools.bench.runner import _agreeing

    _, entries = _agreeing(dataclasses.replace(in_jax.CASES[name], shape=(2, 2, 50, 64)).prepare(quick=True))
    assert [entry["status"] for entry in entries.values()] == ["ok"] * (2 if "linear" in name else 4)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", [name for name in models.CASES if not name.endswith("4k") and name != "bert"])
@pytest.mark.filterwarnings("ignore")
def test_each_model_case_agrees_with_its_peers_at_a_small_size(name):
    from heedful._tools.bench.runner import _agreeing

    case = models.CASES[name]
    small = dataclasses.replace(case, batch=min(case.batch, 4), length=min(case.length, 24), layers=1)
    _, entries = _agreeing(small.prepare(quick=name != "minilm-padded"))
    assert len(entries) > 1
    assert {entry["status"] for entry in entries.values()} == {"ok"}, entries


@pytest.mark.pretrained
@pytest.mark.one_in(8)
@pytest.mark.filterwarnings("ignore")
def test_each_engines_int8_agrees_with_float32():
    from heedful._tools.bench.runner import _agreeing

    _, entries = _agreeing(embeddings.EmbeddingCase("MiniLM-L6", 2, 4).prepare(quick=False))
    assert len(entries) == 7
    assert {entry["status"] for entry in entries.values()} == {"ok"}, entries


@pytest.mark.pretrained
@pytest.mark.one_in(8)
@pytest.mark.parametrize("name", ["smol-int8", "smol-bfloat16-batch", "distilgpt2", "flan-t5-int8", "whisper-int8"])
@pytest.mark.filterwarnings("ignore")
def test_each_generating_engine_agrees_with_float32(name):
    from heedful._tools.bench.runner import _agreeing

    case = generation.CASES[name]
    small = dataclasses.replace(case, length=case.length if "whisper" in name else 20, new_tokens=2)
    contenders, entries = _agreeing(small.prepare(quick=False))
    missing = [label for label, entry in entries.items() if "llama_cpp is not installed" in entry.get("reason", "")]
    assert contenders.keys() == entries.keys() - missing, entries
    assert all(entry.get("least_cosine", 1) > 0.98 for entry in entries.values()), entries
    assert contenders["heedful"].run()[0].shape == contenders["sdpa"].run()[0].shape


def test_the_peaks_loop_really_runs():
    sums = TENSORS.launch(peak._plan, {}, "float32")["sums"]  # each of its chains grows by a factor of e
    torch.testing.assert_close(sums, torch.full_like(sums, sum(range(2, 14)) * math.e), rtol=0.02, atol=0)


@pytest.mark.one_in(8)
@pytest.mark.parametrize("name", other_models.CASES)
def test_each_other_models_contenders_agree(name):
    from heedful._tools.bench.runner import _agreeing

    case = other_models.CASES[name]
    _, entries = _agreeing(case.prepare(quick=True))
    expected = ["heedful", "sdpa", *(["heedful-float32"] if case.quantize else [])]
    assert {label: entry["status"] for label, entry in entries.items()} == dict.fromkeys(expected, "ok")


def test_a_missing_peer_is_named_and_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(exact, "sdpa", lambda q, k, v, **options: v)
    monkeypatch.setattr(peers, "openvino", lambda *arguments: peers.imported("no_such_peer"))
    result = invoke("bench", "tiny", "--quick")
    assert result.exit_code == 1
    assert all(text in result.stdout for text in ("DIFFERS", "results differ", "no_such_peer is not installed"))


def test_other_kinds_of_attention_are_timed_without_a_rate():
    arguments = "bench", "--shape", "1,2,70,16", "--features", "8", "--causal", "--rounds", "5"
    (case,) = json.loads(invoke(*arguments, "--json").stdout)["cases"]
    rated = {name: entry["gflops"] is not None for name, entry in case["contenders"].items()}
    assert rated == {
        "heedful": True,
        "chunked": True,
        "chunked-loop": True,
        "sdpa": False,
        "heedful-exact": False,
        "performer-pytorch": False,
    }
    assert "performer-pytorch" in invoke(*arguments).stdout


def test_a_run_that_stops_reports_what_it_has_measured(monkeypatch):
    monkeypatch.setitem(catalog.CASES, "long", None)
    result = invoke("bench", "tiny", "long", "--quick", "--json")
    assert (result.exit_code, [case["name"] for case in json.loads(result.stdout)["cases"]]) == (1, ["tiny"])
    assert "stopped at long" in result.stderr


@pytest.mark.one_in(3)
def test_random_cases_and_ring_attention():
    cases = json.loads(invoke("bench", "--random", "2", "--quick", "--json").stdout)["cases"]
    assert [list(case["contenders"]) for case in cases] == [["heedful", "sdpa"]] * 2
    assert "speed-up" in invoke("bench", "--ranks", "2", "--shape", "1,1,64,8").stdout


def test_listing_cases():
    assert list(json.loads(invoke("bench", "--list", "--json", "vision*").stdout)) == ["vision", "vision-train"]
    assert all(name in invoke("bench", "--list", "--quick").stdout for name in catalog.QUICK)


@pytest.mark.parametrize(
    "arguments",
    [
        ["nothing"],
        ["--shape", "1,2,3"],
        ["--shape", "1,2,0,4"],
        ["--shape", "1,4,8,8", "--kv-heads", "3"],
        ["--causal"],
        ["--device", "tpu"],
        ["--ranks", "2", "long"],
        ["--random", "2", "--sweep"],
        ["--shape", "1,4,8,8", "--features", "8", "--keys", "3"],
    ],
)
def test_wrong_usage(arguments):
    result = invoke("bench", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "Invalid value" in result.stderr


def test_a_shape_too_large_for_memory_fails_without_a_traceback():
    finished = run("-m", "heedful", "bench", "--shape", "100000,1000,100000,64")
    assert finished.returncode == 1
    assert "allocate" in finished.stderr
    assert "Traceback" not in finished.stderr


@pytest.mark.one_in(3)
def test_check_passes_with_progress_and_covers_every_attention_kernel(kernels):
    result = invoke("check", "--json")
    outcomes = json.loads(result.stdout)["checks"]
    assert result.exit_code == 0, [outcome for outcome in outcomes if not outcome["passed"]]
    assert f"{len(outcomes)}/{len(outcomes)}" in result.stderr
    assert {outcome["platform"] for outcome in outcomes} >= {"numpy/cpu", "torch/cpu", "torch/native", "jax/cpu"}
    others = (
        "fma_peak",
        "few_",
        "many_",
        "route",
        "pack_",
        "unpack_",
        "convolve",
        "attention_linearized",
        "window_",
        "ffi_",
        "run_program",
    )
    assert set(kernels) == {kernel.name for kernel in all_kernels() if not kernel.name.startswith(others)}


def test_check_reports_a_wrong_gradient_and_a_crash(monkeypatch):
    monkeypatch.setattr(linear_plan, "decay_gradient", lambda arrays, call, q_shares, *others: q_shares)
    monkeypatch.setattr(neighborhood_plan, "job_for", lambda *arguments, **schedule: 1 / 0)
    monkeypatch.setattr(checks, "_platforms", lambda: [(checks.Platform("torch", "cpu", "cpu"), ["float32"])])
    result = invoke("check")
    assert result.exit_code == 1
    assert all(text in result.stdout for text in ("FAIL", "the error is above", "ZeroDivisionError", "6 failed"))


@pytest.mark.one_in(3)
def test_warmup_fills_the_cache_once_and_then_check_needs_no_compiler_or_pytorch(tmp_path):
    at_hand = [kernel.name for kernel in all_kernels() if kernel.name != "linear_step" and cache.read(kernel.name)]
    for name in at_hand:
        shutil.copy(cache.entry_path(name), tmp_path)
    first, second = (run("-m", "heedful", "warmup", "--json", HEEDFUL_CACHE_DIR=tmp_path) for _ in range(2))
    expected = {kernel.name: "cached" if kernel.name in at_hand else "compiled" for kernel in all_kernels()}
    assert json.loads(first.stdout)["kernels"] == expected
    assert set(json.loads(second.stdout)["kernels"].values()) == {"cached"}
    assert all(kernel.name in second.stderr for kernel in all_kernels())
    hide = "import sys; sys.modules.update(torch=None, jax=None); from heedful._tools.cli import main; main()"
    checked = run("-c", hide, "check", HEEDFUL_CACHE_DIR=tmp_path)
    assert "23 passed, 0 failed" in checked.stdout
    assert "compiling" not in checked.stderr


def test_the_startup_cases_are_listed_and_refuse_what_does_not_apply(tmp_path):
    assert {"first-forward", "warmup"} < json.loads(invoke("bench", "--startup", "--list", "--json").stdout).keys()
    for wrong in (
        ["--startup", "vision"],
        ["--startup", "--sweep"],
        ["--startup", "--beside", tmp_path],
        ["--beside", "."],
    ):
        assert invoke("bench", *map(str, wrong)).exit_code == 2


@pytest.mark.one_in(6)
def test_a_startup_case_starts_each_version_with_an_empty_cache(tmp_path):
    (tmp_path / "heedful").mkdir()
    (tmp_path / "heedful" / "__init__.py").write_text("""if True:
        import os, time
        assert not os.listdir(os.environ["HEEDFUL_CACHE_DIR"])
        explain, attention = lambda *_: None, lambda *_, **options: time.sleep(0.01)
    """)
    case = startup.time_startup("first-forward", tmp_path, 1, 2, lambda: None)
    ours, other = case["contenders"].values()
    assert 0.01 <= other["seconds"] < ours["seconds"]
    assert (ours["ratio"], other["ratio"]) == (1, other["seconds"] / ours["seconds"])
    print_startup({"cpu": {"name": "any"}, "rounds": 1, "cases": [case]})


def test_warmup_fails_if_it_cannot_keep_its_work(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HEEDFUL_CACHE_DIR", str(tmp_path / "file" / "folder"))
    monkeypatch.setattr("heedful._cpu.runtime.compiling.machine_code", lambda sources: (b"code" for _ in sources))
    result = invoke("warmup")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "writable folder" in str(result.exception)
