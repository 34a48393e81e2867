"""The call that has to compile, in unfriendly surroundings."""

import os
import sys
import textwrap

import pytest
from processes import python, run

from heedful._cpu.runtime import compiling as compiler

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX's signals, forks and descriptors")

# `attend` uses the smallest kernel that a user can reach, since each of these tests compiles it.
PRELUDE = """
import os, signal, subprocess, sys, threading, time, numpy as np, heedful
from heedful._cpu.runtime import compiling as compiler
from heedful._cpu.runtime import kernel

def attend():
    x = np.ones((2, 1, 8), np.float32)
    assert np.allclose(heedful.linear_attention(x, x, 3 * x, causal=True), 3)

def while_compiling(action):
    "Do something once, when the compiler's process has imported Numba. The list that is returned gets that process."
    children, start, replies = [], subprocess.Popen, compiler._replies
    subprocess.Popen = lambda *arguments, **options: children.append(start(*arguments, **options)) or children[-1]

    def watched(*arguments):
        subprocess.Popen, compiler._replies = start, replies
        lines = replies(*arguments)
        yield next(lines)
        action()
        yield from lines

    compiler._replies = watched
    return children

def fork_and(action):
    if (pid := os.fork()) == 0:
        signal.alarm(120)
        action()
        os._exit(0)
    return pid

signal.signal(signal.SIGINT, signal.default_int_handler)
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HEEDFUL_CACHE_DIR", str(tmp_path / "cache"))


def program(code, **environment):
    return python(PRELUDE + textwrap.dedent(code), **environment)


def test_without_a_home_folder(tmp_path):
    finished = program(f"""
        import json, pwd
        from heedful._tools.cli import app
        from typer.testing import CliRunner
        for name in "HOME", "XDG_CACHE_HOME", "HEEDFUL_CACHE_DIR":
            os.environ.pop(name, None)
        pwd.getpwuid = {{}}.__getitem__
        sys.modules.update(torch=None, jax=None)
        os.chdir({str(tmp_path)!r})
        attend()
        assert json.loads(CliRunner().invoke(app, ["info", "--json"]).stdout)["cache"]["folder"] is None
    """)
    assert "no home folder for the cache, so set HEEDFUL_CACHE_DIR" in finished.stderr
    assert not list(tmp_path.iterdir())


BROKEN_PIPE = "reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 2)"


@pytest.mark.parametrize("damage", ["sys.stderr = None", "sys.stderr.close()", "os.close(2)", BROKEN_PIPE])
def test_a_notice_that_cannot_be_shown_changes_neither_stdout_nor_the_exit_status(damage):
    code = f"import os, sys; from heedful._cpu.runtime.notice import notify; {damage}; notify('hello')"
    assert python(code, PYTHONUNBUFFERED="").stdout == ""


def test_in_a_daemon_that_has_closed_its_streams_and_ignores_its_children():
    program("""
        os.closerange(0, 3)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        attend()
        assert "numba" not in sys.modules
    """)


def test_the_compiler_finds_the_callers_packages_and_none_of_the_users_files(tmp_path):
    for name in "numba", "heedful", "subprocess", "sitecustomize":
        (tmp_path / f"{name}.py").write_text("open('imported', 'w'); raise SystemExit")
    code = f"""
        os.chdir({str(tmp_path)!r})
        os.environ.update(PYTHONPATH=os.getcwd(), HEEDFUL_ISA="nonsense", PYTHONVERBOSE="1", NUMBA_DEBUG="nonsense")
        sys.path.append(os.getcwd())
        attend()
        assert "numba" not in sys.modules
    """
    search_path = ["", *map(os.path.abspath, sys.path)]
    finished = run("-S", "-c", f"import sys; sys.path += {search_path}" + PRELUDE + textwrap.dedent(code))
    assert (finished.returncode, finished.stdout, len(finished.stderr.splitlines())) == (0, "", 2), finished.stderr
    assert not (tmp_path / "imported").exists()


def test_ctrl_c_ends_the_compiler_quietly_and_the_next_call_works():
    finished = program("""
        os.setpgrp()
        press_ctrl_c = lambda: os.killpg(0, signal.SIGINT)  # a terminal signals the whole group
        children = while_compiling(press_ctrl_c)
        try:
            attend()
        except KeyboardInterrupt:
            print(children[0].returncode == -signal.SIGKILL)
        signal.signal(signal.SIGINT, lambda *_: print("handled"))  # now the program chooses to go on
        while_compiling(press_ctrl_c)
        attend()
    """)
    assert finished.stdout.split() == ["True", "handled"]
    assert all(line.startswith("heedful: ") for line in finished.stderr.splitlines())


def test_a_fork_while_another_thread_compiles_or_links():
    program("""
        import llvmlite.binding as llvm
        compiling, linking, forked = threading.Event(), threading.Event(), threading.Event()
        while_compiling(lambda: (compiling.set(), forked.wait()))
        parent = os.getpid()

        def linger_in_llvm():
            if os.getpid() == parent and not linking.is_set():
                linking.set()
                time.sleep(0.3)

        llvm.ffi.register_lock_callback(linger_in_llvm, lambda: None)
        first = threading.Thread(target=attend)
        first.start()
        compiling.wait()
        children = [fork_and(attend)]
        forked.set()
        linking.wait()
        children.append(fork_and(attend))
        first.join()
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]
    """)


def test_where_no_child_can_start_ctrl_c_and_a_fork_still_leave_numba_whole():
    finished = program("""
        class Interrupt:
            def find_spec(self, name, *_):
                if name == "numba.core.datamodel":
                    sys.meta_path.remove(self)
                    signal.raise_signal(signal.SIGINT)
                    forker.start()

        forker = threading.Thread(target=lambda: print(os.waitpid(fork_and(attend), 0)[1]))
        sys.executable = ""
        sys.meta_path.insert(0, Interrupt())
        try:
            attend()
        except KeyboardInterrupt:
            forker.join()
            print("interrupted")
        attend()
    """)
    assert finished.stdout.split() == ["0", "interrupted"]


@pytest.mark.parametrize(
    ("name", "frozen", "is_started"),
    [("python", False, True), ("python", True, False), ("uwsgi", False, False), ("missing-python", False, False)],
)
def test_without_a_working_python_the_caller_compiles(name, frozen, is_started, tmp_path, monkeypatch):
    for present in "python", "uwsgi":
        (tmp_path / present).write_text(f"#!/bin/sh\ntouch {tmp_path}/started; echo usage; exit 2")
        (tmp_path / present).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / name))
    monkeypatch.setattr(sys, "frozen", frozen, raising=False)
    monkeypatch.setattr(compiler, "_compile", lambda source: source.name.encode())
    assert list(compiler.machine_code([compiler.Source("any", "a"), compiler.Source("any", "b")])) == [b"a", b"b"]
    assert (tmp_path / "started").exists() == is_started


def test_one_child_compiles_several_kernels_and_its_failure_is_reported(tmp_path, monkeypatch):
    (tmp_path / "noisy_kernels.py").write_text("""if True:
        from heedful._cpu.simd.records import Queue
        print("a stray word", end="")
        def first(queue: Queue) -> None: pass
        def second(queue: Queue) -> None: pass
    """)
    monkeypatch.syspath_prepend(tmp_path)
    codes = compiler.machine_code([compiler.Source("noisy_kernels", name) for name in ("first", "second", "third")])
    assert b"first\0" in next(codes)
    assert b"second\0" in next(codes)
    with pytest.raises(RuntimeError, match=r"(?s)compiles third failed.*has no attribute 'third'"):
        next(codes)
    assert "noisy_kernels" not in sys.modules


def test_ctrl_c_and_a_fork_wait_while_pytorchs_operators_are_registered():
    finished = program("""
        import torch
        register, x = torch.library.register_autograd, torch.ones(2, 1, 8)
        explain = lambda: heedful.explain(x, x, x)

        def interrupted(*arguments, **options):
            torch.library.register_autograd = register
            forker.start()
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.2)
            register(*arguments, **options)

        forker = threading.Thread(target=lambda: print(os.waitpid(fork_and(explain), 0)[1]))
        torch.library.register_autograd = interrupted
        try:
            explain()
        except KeyboardInterrupt:
            forker.join()
            print(explain().backend)
    """)
    assert finished.stdout.split() == ["0", "cpu"]
