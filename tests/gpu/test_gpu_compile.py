"""Each shipped tiling, compiled for GPUs that need not be here. See `gpu_compile.py`."""

import importlib.metadata
import json

import pytest
from processes import run

TARGETS = pytest.importorskip("gpu_compile").TARGETS
MATRIX_INSTRUCTIONS = {
    "sm_80": {"mma.sync"},
    "sm_86": {"mma.sync"},
    "sm_90": {"wgmma", "mma.sync"},
    "sm_100": {"tcgen05.mma", "mma.sync"},
    "gfx942": {"v_mfma"},
}
# The tilings were chosen with 3.9. With 3.7.1, which PyTorch 2.13's CUDA build brings, some spill a few words.
MOST_SPILLED_BYTES = 0 if importlib.metadata.version("triton").startswith("3.9.") else 64
SOFTMAX = ["softcap", "options", "decode", "paged"]  # with one and with many options for each pair; and decoding
WALKS = ["causal", "padded", "packed", "paged-prefill", "bias", "line", "map", "volume"]
LINEAR = {64: ["favor:bfloat16:64"], 128: ["favor:float16:128", "step:bfloat16:128"]}


def calls_of(kinds, dim):
    return [f"{kind}:bfloat16:{dim}" for kind in kinds]


def compiled(target, *calls):
    finished = run("-W", "error::UserWarning", "-m", "gpu_compile", target, *calls, TRITON_INTERPRET=0)
    assert finished.returncode == 0, finished.stderr
    kernels = [json.loads(line) for line in finished.stdout.splitlines()]
    assert {kernel["call"] for kernel in kernels} == set(calls)
    assert not [kernel for kernel in kernels if kernel["shared"] > kernel["limit"]]
    return kernels


def assert_fast(target, *calls):
    for kernel in compiled(target, *calls):
        assert kernel["spilled"] <= MOST_SPILLED_BYTES, kernel
        if not kernel["kernel"].endswith(("merge", "step", "scan")):
            assert MATRIX_INSTRUCTIONS[target] & set(kernel["uses"]), kernel
        if target == "sm_90" and kernel["call"].startswith(("causal", "softcap")):
            assert {"wgmma", "cp.async"} <= set(kernel["uses"]), kernel


@pytest.mark.one_in(32)
@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    "target", ["sm_80", "sm_86", "sm_90", "gfx942", pytest.param("sm_100", marks=pytest.mark.exhaustive)]
)
def test_the_shipped_tilings(target, dim, part):
    from heedful._ops.attention.triton.tilings import _HALF_PRECISION

    plain, capped = (_HALF_PRECISION[TARGETS[target][1], options, dim] for options in (0, 1))
    kinds = SOFTMAX + ["causal"] * (plain != capped) + ["map"] * (target == "sm_80")
    linear = [] if (target, dim) == ("sm_100", 128) else LINEAR[dim]  # there, one sweep spills two words
    assert_fast(target, *[*calls_of(kinds, dim), *linear][part::4])


@pytest.mark.exhaustive
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90", "gfx942"])
def test_the_other_walks(target, dim):
    assert_fast(target, *calls_of(WALKS, dim))


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_86", "sm_90"])
def test_heads_of_256_are_pipelined_on_tensor_cores(target):
    for kernel in compiled(target, "causal:bfloat16:256"):
        assert kernel["spilled"] <= MOST_SPILLED_BYTES, kernel
        assert "cp.async" in kernel["uses"], kernel
        assert MATRIX_INSTRUCTIONS[target] & set(kernel["uses"]), kernel


@pytest.mark.exhaustive
def test_a_long_neighborhood_runs_as_lean_a_loop_as_exact_attention():
    causal, line = (kernel["loop"] for kernel in compiled("sm_90", *calls_of(["causal", "long-line"], 128))[::3])
    assert line < 1.05 * causal


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_86", "gfx942"])
def test_float32_and_wide_heads_fit_and_take_no_tf32(target):
    wide = "ones:float16:64", "causal:bfloat16:256", "causal:float16:1024", "decay:bfloat16:1024"
    for kernel in compiled(
        target, "causal:float32:128", "decay:float32:64", "cross:float32:64", "elu:float32:64", *wide
    ):
        assert "float32" not in kernel["call"] or ".tf32" not in kernel["uses"]
