"""The kernel cache: whatever state its folder is in, the results are right."""

import compileall
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from processes import python, run

import heedful
from heedful._cpu import sources, target
from heedful._cpu.runtime import cache

posix_only = pytest.mark.skipif(os.name != "posix", reason="uses POSIX's permissions and limits")
# The smallest kernel that a user can reach, since each of these tests compiles it.
ATTEND = """
import sys, numpy as np, heedful
x = np.ones((2, 1, 8), np.float32)
assert np.allclose(heedful.linear_attention(x, x, 3 * x, causal=True), 3)
print(sorted({"torch", "heedful._cpu.compiler"} & set(sys.modules)))
"""


def test_four_processes_fill_it_at_once_and_the_next_only_loads(tmp_path):
    folder = tmp_path / "new"
    with ThreadPoolExecutor(4) as pool:
        firsts = list(pool.map(lambda _: python(ATTEND, HEEDFUL_CACHE_DIR=folder), range(4)))
    assert any("compiling linear_step" in first.stderr for first in firsts)
    later = python(ATTEND, HEEDFUL_CACHE_DIR=folder)
    assert (later.stdout.strip(), later.stderr, [path.suffix for path in folder.iterdir()]) == ("[]", "", [".bin"] * 2)
    assert os.name != "posix" or folder.stat().st_mode & 0o077 == 0


def test_a_garbled_entry_is_compiled_again_and_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("HEEDFUL_CACHE_DIR", str(tmp_path))
    cache.entry_path("linear_step").write_bytes(os.urandom(5000))
    assert "compiling" in python(ATTEND).stderr
    assert cache.read("linear_step")


@pytest.mark.skipif(sys.platform != "linux", reason="not even root can write to Linux's /proc")
def test_a_read_only_folder_costs_only_time():
    assert "set HEEDFUL_CACHE_DIR" in python(ATTEND, HEEDFUL_CACHE_DIR="/proc/self").stderr


@posix_only
def test_a_full_disk_costs_only_time_and_leaves_nothing(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    finished = python(limit + ATTEND, HEEDFUL_CACHE_DIR=tmp_path, PYTHONDONTWRITEBYTECODE=1)
    assert "set HEEDFUL_CACHE_DIR" in finished.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:40] + b"!" + b[41:]])
def test_a_damaged_or_misnamed_entry_is_never_loaded(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("HEEDFUL_CACHE_DIR", str(tmp_path))
    assert cache.write("a", b"machine code")
    assert cache.read("a") == b"machine code"
    shutil.copy(cache.entry_path("a"), cache.entry_path("b"))
    cache.entry_path("a").write_bytes(damage(cache.entry_path("a").read_bytes()))
    assert (cache.read("a"), cache.read("b")) == (None, None)


@posix_only
def test_an_entry_that_someone_else_could_have_written_is_never_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("HEEDFUL_CACHE_DIR", str(tmp_path))
    cache.write("a", b"machine code")
    cache.entry_path("a").chmod(0o666)
    assert cache.read("a") is None
    cache.write("a", b"machine code")
    if os.geteuid() == 0:
        os.chown(cache.entry_path("a"), 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert cache.read("a") is None


@pytest.mark.parametrize(
    "change",
    [{"cpu": "another"}, {"features": frozenset({"another"})}, {"absent_features": frozenset({"another"})}, {}],
    ids=str,
)
def test_another_processors_or_compilers_entry_is_never_loaded(change, tmp_path, monkeypatch):
    monkeypatch.setenv("HEEDFUL_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(target, "TARGET", target.TARGET._replace(**change))
        if not change:
            elsewhere.setattr(cache.llvmlite, "__version__", "0.1")
        assert cache.write("a", b"machine code")
    assert cache.read("a") is None


def test_the_key_follows_the_kernels_sources_and_the_tile_shape(tmp_path):
    shutil.copytree(Path(heedful.__file__).parent, tmp_path / "heedful")

    def key(isa="avx2"):
        code = "from heedful._cpu.runtime import cache; print(cache.build_key())"
        return python(code, PYTHONPATH=tmp_path, HEEDFUL_ISA=isa).stdout

    keys = [key()]
    assert key() == keys[0] != key("neon")
    for source in "_cpu/simd/functions.py", "_ops/neighborhood/cpu/quads/scores.py":
        with (tmp_path / "heedful" / source).open("a") as helpers:
            helpers.write("\n")
        keys.append(key())
    assert len(set(keys)) == 3


@pytest.fixture
def package(tmp_path):
    """A copy of heedful, as git has it."""
    unbuilt = shutil.ignore_patterns(f"{sources.BUNDLE}*")
    return shutil.copytree(Path(heedful.__file__).parent, tmp_path / "site" / "heedful", ignore=unbuilt)


def test_sources_that_change_after_the_import_reach_neither_the_process_nor_its_entries(package, tmp_path):
    upgrade = f"""
import pathlib, heedful
for path in pathlib.Path({str(package)!r}).glob("_*/**/*.py"):
    if {{"_cpu", "cpu"}} & set(path.parts):
        path.write_text("raise SystemExit('the new version')")
"""
    settings = {"PYTHONPATH": package.parent, "HEEDFUL_CACHE_DIR": tmp_path / "cache"}
    assert "compiling" in python(upgrade + ATTEND, **settings).stderr
    assert "the new version" in run("-c", ATTEND, **settings).stderr
    assert python(ATTEND, HEEDFUL_CACHE_DIR=tmp_path / "cache").stderr == ""


@pytest.mark.one_in(2)
@pytest.mark.parametrize("is_built", [True, False])
def test_a_frozen_application_compiles_from_the_bundle_that_a_build_adds(is_built, package, tmp_path):
    if is_built:
        (package / "_cpu" / f"{sources.BUNDLE}.py").write_text(sources.bundle())
    compileall.compile_dir(package, quiet=1, legacy=True, optimize=2)
    for path in [*package.rglob("*.py"), *package.rglob("__pycache__/*")]:
        path.unlink()
    finished = run("-c", ATTEND, PYTHONPATH=package.parent, HEEDFUL_CACHE_DIR=tmp_path / "cache")
    assert (finished.returncode == 0) == is_built, finished.stderr
    assert ("compiled in" if is_built else "cannot be found") in finished.stderr
