"""What threads share: counters, and a stage's queue of work items."""

from heedful._cpu.compiler import ir
from heedful._cpu.compiler.language import I32, I64, Builder, inline, intrinsic, primitive
from heedful._cpu.runtime.jobs import Queue, word_of
from heedful._cpu.simd.memory import Longs
from heedful._cpu.target import TARGET

_SPINS = 1000  # some tens of microseconds. After that, the thread that is waited for may be waiting for this core


@primitive
def add_atomically(b: Builder, counter: Longs, amount: int) -> int:
    """Return the old count. What other threads wrote before they added is then visible."""
    return b.atomic_rmw("add", counter, amount, "acq_rel")


@primitive
def read_shared(b: Builder, counter: Longs) -> int:
    """What other threads wrote before they added to it is then visible."""
    return b.load_atomic(counter, "acquire", 8)


@inline
def count_arrival(counter: Longs) -> int:
    return add_atomically(counter, 1)


@primitive
def _pause(b: Builder) -> None:
    if TARGET.is_x86:
        intrinsic(b, "llvm.x86.sse2.pause", ir.VOID)


@primitive
def _yield_core(b: Builder) -> None:
    intrinsic(b, "SwitchToThread" if "windows" in TARGET.triple else "sched_yield", I32)


@inline
def wait_for_zero(counter: Longs) -> None:
    spins = 0
    while read_shared(counter) != 0:
        spins += 1
        if spins < _SPINS:
            _pause()
        else:
            _yield_core()


@primitive
def _item_counter(b: Builder, queue: Queue) -> Longs:
    return b.gep(b.bitcast(queue, I64.as_pointer()), [I64(word_of(Queue, "next_item"))])


@inline
def take_item(queue: Queue) -> int:
    """The next work item, or -1 when none is left."""
    item = count_arrival(_item_counter(queue))
    return item if item < queue.end_item else -1
