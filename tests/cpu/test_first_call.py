"""The call that has to compile, in unfriendly surroundings."""

import io
import os
import re
import sys
import textwrap
from unittest import mock

import pytest
from processes import python

from heedful._cpu.runtime import notice

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX's signals, forks and descriptors")

# `attend` uses the smallest kernel that a user can reach, since each of these tests compiles it.
PRELUDE = """
import os, signal, sys, threading, time, numpy as np, heedful
from heedful._cpu.compiler import private

def attend():
    x = np.ones((2, 1, 8), np.float32)
    assert np.allclose(heedful.linear_attention(x, x, 3 * x, causal=True), 3)

def while_compiling(action):
    "Do something once, on a thread that is about to run LLVM's passes."
    run_passes, turn = private.run_passes, threading.Lock()

    def watched(*arguments):
        if turn.acquire(blocking=False):
            action()
        run_passes(*arguments)

    private.run_passes = watched

def fork_and(action):
    if (pid := os.fork()) == 0:
        signal.alarm(120)
        action()
        os._exit(0)
    return pid

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.alarm(120)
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
    """)


def test_it_needs_no_other_process():
    finished = program("""
        sys.addaudithook(lambda event, _: event.startswith(("subprocess", "os.fork")) and print(event))
        attend()
    """)
    assert (finished.stdout, len(finished.stderr.splitlines())) == ("", 2)


def test_ctrl_c_ends_the_wait_at_once_and_the_next_call_works():
    finished = program("""
        noticed = threading.Event()
        press_ctrl_c = lambda: os.kill(os.getpid(), signal.SIGINT)
        while_compiling(lambda: (press_ctrl_c(), print(noticed.wait(60))))
        try:
            attend()
        except KeyboardInterrupt:
            noticed.set()
        signal.signal(signal.SIGINT, lambda *_: print("handled"))  # now the program chooses to go on
        while_compiling(press_ctrl_c)
        attend()
    """)
    assert finished.stdout.split() == ["True", "handled"]
    assert all(line.startswith("heedful: ") for line in finished.stderr.splitlines())


def test_a_fork_while_another_thread_compiles_or_links():
    program("""
        import llvmlite.binding as llvm
        compiling, lingered, linking = threading.Event(), threading.Event(), threading.Event()
        while_compiling(lambda: (compiling.set(), time.sleep(0.3), lingered.set()))
        parent = os.getpid()

        def linger_in_llvm():
            is_first = os.getpid() == parent and threading.current_thread() is first
            if is_first and lingered.is_set() and not linking.is_set():
                linking.set()
                time.sleep(0.3)

        first = threading.Thread(target=attend)
        llvm.ffi.register_lock_callback(linger_in_llvm, lambda: None)
        first.start()
        compiling.wait()
        children = [fork_and(attend)]
        assert lingered.is_set()  # the fork waited for LLVM
        linking.wait()
        children.append(fork_and(attend))
        first.join()
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]
    """)


def test_ctrl_c_and_a_fork_wait_while_the_kernels_modules_are_imported():
    finished = program("""
        class Interrupt:
            def find_spec(self, name, *_):
                if name == "heedful._cpu.simd.vectors":
                    sys.meta_path.remove(self)
                    signal.raise_signal(signal.SIGINT)
                    forker.start()

        forker = threading.Thread(target=lambda: print(os.waitpid(fork_and(attend), 0)[1]))
        sys.meta_path.insert(0, Interrupt())
        try:
            attend()
        except KeyboardInterrupt:
            forker.join()
            print("interrupted")
        attend()
    """)
    assert finished.stdout.split() == ["0", "interrupted"]


def test_where_no_thread_can_start_the_caller_compiles():
    finished = program("import atexit; atexit.register(lambda: (attend(), print('attended')))")
    assert finished.stdout.split() == ["attended"]


def test_units_compile_side_by_side_and_outside_llvmlites_lock():
    program("""
        import llvmlite.binding as llvm
        from heedful._cpu.runtime import compiling
        compiling.usable_cpus = lambda: 2
        both, run_passes, waiting = threading.Barrier(2, timeout=60), private.run_passes, [True, True]
        locked_by = []
        llvm.ffi.register_lock_callback(lambda: locked_by.append(threading.get_ident()), lambda: None)

        def watched(*arguments):
            if waiting and waiting.pop():
                both.wait()
            before = locked_by.count(threading.get_ident())
            run_passes(*arguments)
            assert locked_by.count(threading.get_ident()) == before

        private.run_passes = watched
        attend()
    """)


@pytest.mark.one_in(3)
def test_training_compiles_both_passes_together():
    finished = program("""
        import torch
        x = torch.ones(1, 40, 8, requires_grad=True)
        heedful.attention(x, x, x).sum().backward()
    """)
    (line,) = (line for line in finished.stderr.splitlines() if line.startswith("heedful: compiling"))
    assert all(name in line for name in ("attention_forward", "attention_backward"))


@pytest.mark.one_in(4)
def test_generate_compiles_the_prompts_kernels_and_the_steps_together():
    finished = program("""
        import torch
        from tiny_models import DECODERS, build
        model = heedful.accelerate(build(DECODERS["llama"]), quantize="int8")
        model.generate(torch.randint(3, 90, (1, 40)), max_new_tokens=3, eos_token_id=None, do_sample=False)
    """)
    packing, layers = (line for line in finished.stderr.splitlines() if line.startswith("heedful: compiling"))
    assert all(name in packing for name in ("pack_weight_int8", "many_tokens_int8", "few_tokens_int8"))
    assert all(name in layers for name in ("attention_forward", "attention_decode", "routines"))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_wait_of_over_a_second_shows_progress_on_a_terminal(is_terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(notice, "time", mock.Mock(perf_counter=iter([0.0, 0.9, 1.5]).__next__))
    with notice.progress_line() as show:
        show(0, 4)
        show(1, 4)
    bar = r"\rheedful: \[#{5} {15}\] 1 of 4 parts, 1.5 s\r +\r"
    assert re.fullmatch(bar if is_terminal else "", stream.getvalue())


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
