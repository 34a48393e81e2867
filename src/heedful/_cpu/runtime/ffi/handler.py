"""Running one program for XLA, on XLA's own threads.

No thread waits for the others to finish, since one of them might be queued behind it. The handler returns a future,
and the last worker to leave the program completes it.
"""

from typing import Annotated

from heedful._cpu.compiler.language import helper
from heedful._cpu.runtime.ffi.abi import (
    METADATA,
    RESOURCE_EXHAUSTED,
    VERSION,
    Api,
    ArrayAttribute,
    Buffer,
    Extension,
    Frame,
    Metadata,
)
from heedful._cpu.runtime.ffi.targets import MESSAGE_WORDS
from heedful._cpu.runtime.jobs import Header
from heedful._cpu.runtime.layouts import MADV_HUGEPAGE, WORTH_HUGE_PAGES
from heedful._cpu.runtime.runner import run_stages
from heedful._cpu.simd.memory import CACHE_LINE, Longs, call, call_with_three, free, malloc
from heedful._cpu.simd.records import Record, record, size_of
from heedful._cpu.simd.sharing import add_atomically, count_arrival

_ENTERED, _LEFT, _INSIDE, _OWNERS = range(4)
_CLOSED = 1 << 32
_LARGEST_PAGE = 1 << 16


@record
class Request(Record):
    """A target keeps this on its stack."""

    frame: int
    kernels: int
    worker: int
    error: int
    scratch: int  # the address of five words
    madvise: int  # 0 where there is none


@record
class Run(Record):
    """It outlives the frame. The copy of the script follows it."""

    allocation: int
    api: int
    future: int
    script: int
    image: int
    scratch: int
    counts: Annotated[Longs, 4]


_RUN_BYTES = size_of(Run)


@helper
def _ask(function: int, scratch: int, first: int, second: int, third: int) -> int:
    """Call one of XLA's functions. It accepts more arguments than it knows."""
    words = Longs(scratch)
    words[0], words[1], words[2], words[3], words[4] = 40, 0, first, second, third
    return call(function, scratch)


@helper
def _complete(run: Run) -> None:
    api = Api(run.api)
    if Header(run.image).out_of_memory:
        error = _ask(api.create_error, run.scratch, run.script, RESOURCE_EXHAUSTED, 0)
        _ask(api.fail_future, run.scratch, run.future, error, 0)
    else:
        _ask(api.finish_future, run.scratch, run.future, 0, 0)


@helper
def _let_go(run: Run) -> None:
    if add_atomically(run.counts + _OWNERS, -1) == 1:
        free(run.allocation)


def ffi_worker(run: Run) -> None:
    """The first to leave the program knows that no item is left, and closes it to those who have not yet started."""
    if count_arrival(run.counts + _ENTERED) < _CLOSED:
        run_stages(run.image)
        change = -1
        if count_arrival(run.counts + _LEFT) == 0:
            change += add_atomically(run.counts + _ENTERED, _CLOSED)
        if add_atomically(run.counts + _INSIDE, change) + change == 0:
            _complete(run)
    _let_go(run)


@helper
def _prepare(frame: Frame, start: int, script: ArrayAttribute, madvise: int) -> None:
    """Copy the script to behind the run at `start`, and put the buffers' addresses in its image."""
    run, source = Run(start), Longs(script.address)
    run.scratch, run.script = start + _RUN_BYTES, start + _RUN_BYTES + CACHE_LINE
    words = Longs(run.script)
    for index in range(script.count):
        words[index] = source[index]
    operands, table = words[MESSAGE_WORDS], words + MESSAGE_WORDS + 2
    run.image = run.script + 8 * words[MESSAGE_WORDS + 1]
    for index in range(operands):
        word, place, size = table[3 * index], table[3 * index + 1], table[3 * index + 2]
        buffer = Buffer(frame.inputs[place] if place >= 0 else frame.results[-1 - place])
        Longs(run.image)[word] = buffer.address
        if madvise != 0 and size >= WORTH_HUGE_PAGES:
            first_page = (buffer.address + _LARGEST_PAGE) & -_LARGEST_PAGE
            call_with_three(madvise, first_page, size - 2 * _LARGEST_PAGE, MADV_HUGEPAGE)


def ffi_handler(request: Request) -> None:
    frame, scratch = Frame(request.frame), request.scratch
    if frame.extension != 0 and Extension(frame.extension).kind & 0xFFFFFFFF == METADATA:
        metadata = Metadata(Extension(frame.extension).metadata)
        metadata.version_size, metadata.version_extension, metadata.version = 24, 0, VERSION
        return
    api, script = Api(frame.api), ArrayAttribute(frame.attributes[0])
    allocation = malloc(2 * CACHE_LINE + _RUN_BYTES + 8 * script.count)
    if allocation == 0:
        request.error = _ask(api.create_error, scratch, script.address, RESOURCE_EXHAUSTED, 0)
        return
    request.error = _ask(api.create_future, scratch, 0, 0, 0)
    if request.error != 0:
        free(allocation)
        return

    start = (allocation + CACHE_LINE) & -CACHE_LINE
    _prepare(frame, start, script, request.madvise)
    run = Run(start)
    run.allocation, run.api, run.future = allocation, frame.api, Longs(scratch)[2]
    Header(run.image).kernels = request.kernels
    frame.future, threads, counts = run.future, Header(run.image).threads, run.counts
    counts[_ENTERED], counts[_LEFT], counts[_INSIDE], counts[_OWNERS] = 0, 0, 0, threads
    for _ in range(threads - 1):
        error = _ask(api.schedule, scratch, frame.context, request.worker, start)
        if error != 0:  # XLA runs without a pool
            _ask(api.destroy_error, scratch, error, 0, 0)
            _let_go(run)
    call(request.worker, start)
