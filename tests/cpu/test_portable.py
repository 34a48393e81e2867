"""Portable kernels: a host that has none of its own takes them, and gets the same bits."""

import json
import os
import re

import pytest
from processes import python, run

from heedful._cpu import portable
from heedful._cpu.products.choice import PRODUCTS, instruction_for
from heedful._cpu.target import TARGET, TILE_SHAPES, Target
from heedful._tools.warming import kernels_of

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
V3 = "sse3 ssse3 sse4.1 sse4.2 crc32 popcnt cx16 sahf avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave aes"
V4 = f"{V3} avx512f avx512bw avx512cd avx512dq avx512vl"
MULTIPLY = """
import hashlib, numpy as np, bare_products
x, weight = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
print(hashlib.sha256(bare_products.multiply("float32", x, weight).tobytes()).hexdigest())
bare_products.check(["int8"])
"""


@pytest.mark.parametrize(
    ("triple", "shape", "features", "wanted"),
    [
        pytest.param(X86, "avx2", V3, {"float32": "avx2", "int8": "avx2"}, id="Zen 3"),
        pytest.param(X86, "avx2", f"{V3} avxvnni", {"float32": "avx2", "int8": "avx2-vnni"}, id="Alder Lake"),
        pytest.param(X86, "avx512", V4, {"float32": "avx512", "int8": "avx512"}, id="Skylake"),
        pytest.param(X86, "avx512", f"{V4} avx512vnni", {"int8": "avx512-vnni"}, id="Ice Lake"),
        pytest.param(X86, "avx512", f"{V4} avx512vnni avx512bf16", {"bfloat16": "avx512-vnni-bf16"}, id="Zen 4"),
        pytest.param(X86, "avx512", f"{V4} avx512bf16", {"float32": "avx512", "bfloat16": None}, id="VNNI hidden"),
        pytest.param(X86, "avx2", V3.replace("bmi2", ""), {"float32": None}, id="BMI2 hidden"),
        pytest.param(X86, "avx2", "sse3 ssse3 avx", {"float32": None, "int8": None}, id="Sandy Bridge"),
        pytest.param(ARM, "neon", "neon dotprod", {"float32": "neon", "int8": "neon-dotprod"}, id="Graviton 2"),
        pytest.param(ARM, "neon", "neon dotprod i8mm bf16 sve", {"int8": "neon-i8mm-bf16"}, id="Graviton 3"),
    ],
)
def test_a_host_takes_the_level_that_it_can_run_and_that_multiplies_as_it_does(triple, shape, features, wanted):
    host = Target(triple, "any", frozenset(features.split()), TILE_SHAPES[shape], frozenset())
    for product, name in wanted.items():
        level = portable.level_for(product, host)
        assert level == portable.levels(host).get(name)
        assert level is None or any(kernel.source.product == product for kernel in kernels_of(level))


def test_the_levels_features_are_named_as_llvm_names_the_hosts():
    for level in portable.levels(TARGET).values():
        assert not TARGET.is_x86 or level.features <= TARGET.features | TARGET.absent_features


@pytest.mark.one_in(2)
def test_a_levels_kernels_are_written_as_the_hosts_own_are():
    """So nothing in them depends on a feature that `level_for` overlooks."""
    code = """
        import hashlib, os
        from heedful._cpu import portable, target, variant
        from heedful._tools.kernels import all_kernels
        product = os.environ["PRODUCT"]
        if os.environ["IS_PORTABLE"]:
            target.TARGET = portable.level_for(product, target.TARGET)
        from heedful._cpu.compiler.build import units_of
        for kernel in all_kernels():
            if kernel.source.product == product:
                units = units_of(kernel.source.function(), kernel.name, variant.Variant(product), target.TARGET)
                print(kernel.name, hashlib.sha256(repr(list(units)).encode()).hexdigest())
    """
    for product in PRODUCTS:
        if portable.level_for(product, TARGET):
            own, taken = (python(code, PRODUCT=product, IS_PORTABLE=flag).stdout for flag in ("", "yes"))
            assert own == taken
            assert own or instruction_for(product) == "portable"


@pytest.mark.one_in(3)
@pytest.mark.skipif(not portable.level_for("int8", TARGET), reason="this processor runs no portable level")
def test_a_host_without_entries_of_its_own_compiles_nothing_and_gets_the_same_bits(tmp_path):
    """With only the kernels that `MULTIPLY` needs."""
    fill = """
        import os
        from heedful._cpu import portable, target
        from heedful._tools import warming
        target.TARGET = portable.level_for(os.environ["PRODUCT"], target.TARGET)
        needed = "many_tokens", "few_tokens", "pack_", "unpack_", "run_program"
        kernels = [k for k in warming.kernels_of(target.TARGET) if k.name.startswith(needed)]
        list(warming.fill(kernels))
    """
    for product in "float32", "int8":
        python(fill, PRODUCT=product, HEEDFUL_CACHE_DIR=tmp_path)
    taken = python(MULTIPLY, HEEDFUL_CACHE_DIR=tmp_path)
    assert (taken.stdout, taken.stderr) == (python(MULTIPLY).stdout, "")


@pytest.mark.exhaustive
@pytest.mark.skipif(not TARGET.features >= set(V3.split()), reason="runs the levels of x86")
def test_one_warmup_serves_every_processor_that_this_one_can_stand_for(tmp_path):
    finished = run("-m", "heedful", "warmup", "--portable", "--json", HEEDFUL_CACHE_DIR=tmp_path)
    assert {name.split("/")[0] for name in json.loads(finished.stdout)["kernels"]} == set(portable.levels(TARGET))
    checks = os.path.join(os.path.dirname(__file__), "../helpers/bare_kernels.py")
    for hidden in "", "avx512bf16", "avx512bf16,avx512vnni", "avx512f", "avx512f,avxvnni":
        finished = run(checks, HEEDFUL_CACHE_DIR=tmp_path, HEEDFUL_WITHOUT=hidden)
        assert finished.returncode == 0, finished.stdout
        assert all("_routine_" in line for line in re.findall("compiling .*", finished.stderr))
