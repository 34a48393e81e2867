"""The tile shapes and fallbacks of other processors. LLVM makes any of them run on this one."""

import platform
import re
from unittest import mock

import llvmlite.binding
import pytest
from processes import python

from heedful._cpu import target
from heedful._cpu.compiler import build
from heedful._cpu.target import TARGET


@pytest.mark.one_in(3)
@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for an older x86")
def test_a_processor_without_fma_or_float16_conversion():
    python(
        """
        from heedful._cpu import target
        target.TARGET = target.TARGET._replace(cpu="x86-64", features=frozenset({"sse2"}))
        import torch
        from oracles import attention as oracle
        from ops import test_guarantees
        oracle.check(*oracle.qkv(dtype=torch.float16), causal=True, softcap=3.0, dropout=0.1, seed=1)
        test_guarantees.test_every_half_precision_value_passes_through_and_means_round_to_even(torch.float16)
        """,
        HEEDFUL_ISA="avx2",
    )


@pytest.mark.skipif("avx2" not in TARGET.features, reason="runs OpenBLAS's AVX2 kernels")
def test_interpreted_kernels_do_not_depend_on_how_blas_rounds():
    pytest.importorskip("triton")
    python(
        """
        import gpu_bridge
        from oracles import attention as oracle
        gpu_bridge.prepare_interpreter()
        q, k, v = oracle.qkv((1,), heads=1, keys=200, dim=64)
        oracle.check(q * 1e4, k * 1e4, v, "triton")
        """,
        OPENBLAS_CORETYPE="Haswell",
        CUDA_VISIBLE_DEVICES="",
    )


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("shape", "triple", "cpu", "multiply", "spill"),
    [
        (
            "avx512",
            "x86_64-unknown-linux-gnu",
            "skylake-avx512",
            r"vfmadd.*zmm",
            r"[yz]mm.*\(%r[sb]p\)|\(%rsp\).*[yz]mm",
        ),
        ("avx2", "x86_64-unknown-linux-gnu", "znver2", r"vfmadd.*ymm", r"ymm.*\(%r[sb]p\)|\(%rsp\).*ymm"),
        ("neon", "aarch64-unknown-linux-gnu", "neoverse-n1", r"fmla", r"\bq\d+, \[sp"),
    ],
)
def test_no_register_tile_spills(shape, triple, cpu, multiply, spill):
    python(
        f"""
        import re
        from heedful._cpu import target
        target.TARGET = target.Target({triple!r}, {cpu!r}, frozenset(), target.TARGET.shape, frozenset())
        from heedful._ops.attention.cpu.plan import FORWARD
        from heedful._cpu.compiler.build import assembly
        code = assembly(FORWARD["float32"].source.function(), "tiles", target.TARGET)
        for vectors, tallest in enumerate(target.TARGET.shape.heights, 1):
            for rows in range(1, tallest + 1):
                tile = code.split(f"register_tile_{{rows}}x{{vectors}}:")[1].split(".Lfunc_end")[0]
                assert len(re.findall({multiply!r}, tile)) >= (8 if rows == tallest else 1) * rows * vectors
                assert not re.findall({spill!r}, tile), (rows, vectors)
        """,
        HEEDFUL_ISA=shape,
    )


@pytest.mark.parametrize(
    ("triple", "cpu", "listed", "hidden", "instruction"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-v2", {"neon": True, "sve": True}, {"neon": True}, r"\bz\d+\.[bhsd]\b"),
        ("x86_64-unknown-linux-gnu", "haswell", {"avx2": True}, {"avx2": True, "bmi2": False}, r"\b(shlx|sarx|mulx)"),
    ],
    ids=["sve", "bmi2"],
)
def test_features_that_the_system_hides_are_not_used(triple, cpu, listed, hidden, instruction):
    finished = python(
        f"""
        import re
        from unittest import mock
        from heedful._cpu import target

        def detected(features):
            with mock.patch.object(target, "llvm") as llvm:
                llvm.get_process_triple, llvm.get_host_cpu_name = lambda: {triple!r}, lambda: {cpu!r}
                llvm.get_host_cpu_features = lambda: features
                return target._detect()

        target.TARGET = detected({hidden})
        from heedful._ops.linear.cpu.plan import STEP
        from heedful._cpu.compiler.build import assembly
        for features in {listed}, {hidden}:
            print(bool(re.search({instruction!r}, assembly(STEP.source.function(), STEP.name, detected(features)))))
        """,
        HEEDFUL_ISA="neon",
    )
    assert finished.stdout.split() == ["True", "False"]


ARM, X86 = "aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"
ZEN_5 = "sse2 sse3 ssse3 sse4.1 sse4.2 avx avx2 fma f16c avxvnni avx512f avx512dq avx512bw avx512vnni avx512bf16"


def detected(triple, listed, monkeypatch, without=""):
    monkeypatch.delenv("HEEDFUL_ISA", raising=False)
    monkeypatch.setenv("HEEDFUL_WITHOUT", without)
    monkeypatch.setattr(target, "_arm_products", dict)
    with mock.patch.object(target, "llvm") as llvm:
        llvm.get_process_triple, llvm.get_host_cpu_name = lambda: triple, lambda: "generic"
        llvm.get_host_cpu_features = lambda: listed
        return target._detect()


@pytest.mark.parametrize("by_variable", [False, True])
@pytest.mark.parametrize(
    ("triple", "listed", "base", "left", "shape"),
    [
        (ARM, "neon sve sve2 sve2-aes sve-bitperm f32mm f64mm i8mm sme", "sve", "neon i8mm sme", "neon"),
        (ARM, "neon sve sve2 sme sme2 sme2p1 sme-f64f64", "sme", "neon sve sve2", "neon"),
        (X86, ZEN_5, "avx512bw", ZEN_5.replace("avx512bw", "").replace("avx512bf16", ""), "avx512"),
        (X86, ZEN_5, "avx512f", "sse2 sse3 ssse3 sse4.1 sse4.2 avx avx2 fma f16c avxvnni", "avx2"),
        (X86, ZEN_5, "fma", "sse2 sse3 ssse3 sse4.1 sse4.2 avx avx2 f16c avxvnni", "avx2"),
        (X86, ZEN_5, "avx2", "sse2 sse3 ssse3 sse4.1 sse4.2 avx fma f16c", "avx2"),
        (X86, ZEN_5, "avx", "sse2 sse3 ssse3 sse4.1 sse4.2", "avx2"),
        (X86, ZEN_5, "ssse3", "sse2 sse3", "avx2"),
        (X86, "avx2 amx-tile amx-bf16", "amx-tile", "avx2", "avx2"),
    ],
)
def test_a_feature_whose_base_is_absent_is_absent(triple, listed, base, left, shape, by_variable, monkeypatch):
    features = dict.fromkeys(listed.split(), True) | {base: by_variable}
    found = detected(triple, features, monkeypatch, without=base * by_variable)
    assert (found.features, found.shape.name) == (set(left.split()), shape)
    assert found.absent_features >= set(listed.split()) - found.features


@pytest.mark.parametrize(
    ("triple", "feature", "base", "register"), [(ARM, "sve2", "sve", r"\bz\d+\.d"), (X86, "avx512vl", "avx512f", "zmm")]
)
def test_the_compiler_drops_such_a_feature_even_if_nothing_else_did(triple, feature, base, register):
    source = """define void @multiply(ptr %place) {
        %x = load <8 x i64>, ptr %place
        %square = mul <8 x i64> %x, %x
        store <8 x i64> %square, ptr %place
        ret void
    }"""
    for absent in [], [base]:
        machine = build._machine(target.Target(triple, "generic", {feature}, TARGET.shape, absent))
        assert bool(re.search(register, machine.emit_assembly(llvmlite.binding.parse_assembly(source)))) != bool(absent)
