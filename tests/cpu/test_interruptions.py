"""Exceptions from signal handlers, at any moment of a call on several threads."""

import sys
import textwrap

import pytest
from processes import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's timers and lists of threads")

PRELUDE = """
import os, random, signal, threading
import numpy as np, heedful
from heedful._cpu.runtime import pool

random.seed(0)
x = np.random.default_rng(0).standard_normal((1, 4, 96, 32), dtype=np.float32)
attend = lambda: heedful.attention(x, x, x)
failures = []

def fail(number, frame):
    if failures and frame.f_code.co_filename != "<string>":  # the test itself is spared
        raise failures.pop()

def interrupt(call, *exceptions):
    "The first comes at a random moment, and the others some microseconds apart."
    failures[:] = exceptions
    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-4), random.uniform(5e-5, 1e-4))
    while failures:
        try:
            call()
        except exceptions:
            pass
    signal.setitimer(signal.ITIMER_REAL, 0)

def assert_pool_is_idle():
    assert pool._workers
    assert not any(pool._Worker.from_address(address).is_claimed for address in pool._workers)

signal.signal(signal.SIGALRM, fail)
"""


def program(code):
    return python(PRELUDE + textwrap.dedent(code))


def test_five_thousand_presses_leave_no_worker_behind():
    program("""
        heedful.set_num_threads(3)
        expected = attend()
        for _ in range(2500):
            interrupt(attend, KeyboardInterrupt, random.choice([KeyboardInterrupt, TimeoutError, SystemExit]))
            assert_pool_is_idle()
            assert np.array_equal(attend(), expected)
        assert len(pool._workers) == 2
    """)


def test_while_the_pool_starts_and_grows_and_other_threads_use_it():
    program("""
        heedful.set_num_threads(1)
        expected, matches, stop = attend(), [], threading.Event()
        for count in range(2, 40):
            heedful.set_num_threads(count)
            interrupt(attend, *[KeyboardInterrupt] * 3)
            np.testing.assert_allclose(attend(), expected, atol=1e-5)
            assert len(pool._workers) == count - 1

        def keep_calling():
            while not stop.is_set():
                matches.append(np.array_equal(attend(), expected))

        heedful.set_num_threads(30)
        expected, others = attend(), [threading.Thread(target=keep_calling) for _ in range(2)]
        for thread in others:
            thread.start()
        for _ in range(200):
            interrupt(attend, KeyboardInterrupt)
        stop.set()
        for thread in others:
            thread.join()
        assert set(matches) == {True}
        assert_pool_is_idle()
        assert 38 < len(pool._workers) < 200
    """)


def test_a_backward_pass_of_several_stages_on_pytorchs_pool_and_after_a_fork():
    program("""
        import torch
        heedful.set_num_threads(3)
        q = torch.randn(1, 1, 300, 32, requires_grad=True)
        train = lambda: torch.autograd.grad(heedful.attention(q, q, q), q, q)[0]
        expected = train()

        def survive():
            for _ in range(100):
                interrupt(train, KeyboardInterrupt)
                assert torch.equal(train(), expected)

        survive()
        assert not pool._workers
        if os.fork() == 0:
            survive()
            assert_pool_is_idle()
            os._exit(0)
        assert os.wait()[1] == 0
    """)


def test_the_workers_run_beside_the_caller_and_the_call_waits_for_them():
    program("""
        import ctypes, time
        together, finished, caller = threading.Barrier(4, timeout=60), [], threading.get_ident()

        @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
        def task(argument):
            together.wait()
            if threading.get_ident() != caller:
                time.sleep(0.05)
            finished.append(argument)

        for _ in range(2):
            finished.clear()
            pool.run_on_pool(task, 1 << 40, 4)
            assert finished == [1 << 40] * 4
    """)


def test_a_call_completes_where_no_thread_can_start():
    program("""
        heedful.set_num_threads(1)
        expected = attend()
        threading.stack_size(1 << 60)
        heedful.set_num_threads(4)
        np.testing.assert_allclose(attend(), expected, atol=1e-5)
        assert not pool._workers
    """)


def test_every_signal_waits_for_work_that_cannot_be_repeated():
    program("""
        from heedful._cpu.runtime.interruptions import uninterrupted
        events = []

        def time_out(number, frame):
            events.append(number)
            raise TimeoutError

        for number in signal.SIGTERM, signal.SIGALRM:
            signal.signal(number, time_out)
        try:
            with uninterrupted(), uninterrupted():
                for number in signal.SIGTERM, signal.SIGALRM, signal.SIGTERM:
                    signal.raise_signal(number)
                events.append("finished")
        except TimeoutError:
            events.append("raised")
        assert events == ["finished", signal.SIGTERM, signal.SIGALRM, "raised"], events
        assert signal.getsignal(signal.SIGTERM) is signal.getsignal(signal.SIGALRM) is time_out
    """)
