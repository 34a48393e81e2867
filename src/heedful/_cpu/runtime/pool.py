"""heedful's own thread pool, for callers that have no OpenMP runtime to borrow.

Its workers write to the caller's arrays, so no exception may leave a launch before they have finished. A signal handler
can raise one between any two steps of Python code. Claiming workers, waking them, working and waiting for them are
therefore one C call. The threads and locks are those of Python's C API, which every system has.
"""

import ctypes
import functools
import os
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

from heedful._cpu.runtime.kernel import load_ir

MOST_THREADS = 1024


class _Worker(ctypes.Structure):
    """Its two locks serve as signals: one thread releases what the other waits to acquire."""

    _fields_ = (
        ("next", c_void_p),
        ("wake", c_void_p),
        ("done", c_void_p),
        ("function", c_void_p),
        ("argument", c_void_p),
        ("is_claimed", c_int64),
    )


_FIELD_ADDRESSES = "\n".join(
    f"%{name}_at = getelementptr i64, ptr %worker, i64 {word}" for word, (name, *_) in enumerate(_Worker._fields_)
)

# A worker's life.
_SERVE = """
define void @serve_pool(ptr %worker) {{
  {field_addresses}
  %wake = load ptr, ptr %wake_at
  %done = load ptr, ptr %done_at
  br label %for_ever
for_ever:
  call i32 {acquire}(ptr %wake, i32 1)
  %function = load ptr, ptr %function_at
  %argument = load ptr, ptr %argument_at
  call void %function(ptr %argument)
  call void {release}(ptr %done)
  br label %for_ever
}}
"""

# Run the function here and on `wanted` idle workers of the list that starts at `worker`. Return how many it lacked.
_SHARE = """
define i32 @share_with_pool(ptr %worker, ptr %function, ptr %argument, i32 %wanted) {{
  {field_addresses}
  %has_enough = icmp eq i32 %wanted, 0
  %list_has_ended = icmp eq ptr %worker, null
  %may_start = or i1 %has_enough, %list_has_ended
  br i1 %may_start, label %work, label %claim
work:
  call void %function(ptr %argument)
  ret i32 %wanted
claim:
  %next = load ptr, ptr %next_at
  %was_claimed = atomicrmw xchg ptr %is_claimed_at, i64 1 acquire
  %is_ours = icmp eq i64 %was_claimed, 0
  br i1 %is_ours, label %hand_over, label %pass_by
pass_by:
  %lacked_later = tail call i32 @share_with_pool(ptr %next, ptr %function, ptr %argument, i32 %wanted)
  ret i32 %lacked_later
hand_over:
  store ptr %function, ptr %function_at
  store ptr %argument, ptr %argument_at
  %wake = load ptr, ptr %wake_at
  call void {release}(ptr %wake)
  %fewer = sub i32 %wanted, 1
  %lacked = call i32 @share_with_pool(ptr %next, ptr %function, ptr %argument, i32 %fewer)
  ; No item is left now, so take the signal back if the worker has yet to wake.
  %taken_back = call i32 {acquire}(ptr %wake, i32 0)
  %has_woken = icmp eq i32 %taken_back, 0
  br i1 %has_woken, label %wait, label %let_go
wait:
  %done = load ptr, ptr %done_at
  call i32 {acquire}(ptr %done, i32 1)
  br label %let_go
let_go:
  store atomic i64 0, ptr %is_claimed_at release, align 8
  ret i32 %lacked
}}
"""


def _c_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_allocate = _c_api("PyMem_RawCalloc", c_void_p, c_size_t, c_size_t)
_free = _c_api("PyMem_RawFree", None, c_void_p)
_new_lock = _c_api("PyThread_allocate_lock", c_void_p)
_free_lock = _c_api("PyThread_free_lock", None, c_void_p)
_acquire = _c_api("PyThread_acquire_lock", c_int, c_void_p, c_int)
_release = _c_api("PyThread_release_lock", None, c_void_p)
_start_thread = _c_api("PyThread_start_new_thread", ctypes.c_long, c_void_p, c_void_p)  # -1 if it cannot

_workers: list[int] = []  # their addresses. Each one's `next` is the one before it
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.clear)


@functools.cache
def _compiled() -> tuple[int, Any]:
    parts = {
        name: f"inttoptr (i64 {ctypes.cast(function, c_void_p).value} to ptr)"
        for name, function in (("acquire", _acquire), ("release", _release))
    }
    serve = load_ir(_SERVE.format(field_addresses=_FIELD_ADDRESSES, **parts), "serve_pool")
    share = load_ir(_SHARE.format(field_addresses=_FIELD_ADDRESSES, **parts), "share_with_pool")
    return serve, ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_int)(share)


def _add_worker(serve: int) -> bool:
    """Tell whether the system had a thread for it. Its memory is not Python's, since it outlives the interpreter."""
    address, wake, done = _allocate(1, ctypes.sizeof(_Worker)), _new_lock(), _new_lock()
    if not (address and wake and done):
        raise MemoryError("a thread of the pool could not be allocated")
    worker = _Worker.from_address(address)
    worker.wake, worker.done = wake, done
    _acquire(wake, True)
    _acquire(done, True)
    if _start_thread(serve, address) == -1:
        _free_lock(wake)
        _free_lock(done)
        _free(address)
        return False
    worker.next = _first_worker()  # only now can a launch find it, so an exception before this leaves the list whole
    _workers.append(address)
    return True


def _first_worker() -> int | None:
    return _workers[-1] if _workers else None


def _grow_to(count: int, serve: int) -> None:
    while len(_workers) < min(count, MOST_THREADS) and _add_worker(serve):
        pass


def run_on_pool(function: Any, argument: int, threads: int) -> None:
    """On this thread and on as many of the others as are to be had."""
    serve, share = _compiled()
    _grow_to(threads - 1, serve)
    if lacked := share(_first_worker(), function, argument, threads - 1):  # other callers have them
        _grow_to(len(_workers) + lacked, serve)
