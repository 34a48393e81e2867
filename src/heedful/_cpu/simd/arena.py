"""A thread's scratch memory. It lasts for a launch, and each stage lays its workspace out in it afresh."""

from collections.abc import Callable
from typing import TypeVar

from heedful._cpu.compiler.language import I64, Builder, helper, inline, primitive, typed_like
from heedful._cpu.runtime.jobs import Queue
from heedful._cpu.simd.memory import CACHE_LINE, Floats, free, malloc
from heedful._cpu.simd.records import Record, record, size_of
from heedful._cpu.simd.vectors import larger

AnyJob = TypeVar("AnyJob")
AnyWork = TypeVar("AnyWork")
_LEAST_BYTES = 256 << 10  # most small calls fit at the first try


@record
class Arena(Record):
    allocation: int
    size: int
    used: int


@primitive
def new_arena(b: Builder) -> int:
    """The address of an empty one, on the caller's stack."""
    words = b.alloca(I64, len(Arena.__annotations__))
    for index in range(len(Arena.__annotations__)):
        b.store(I64(0), b.gep(words, [I64(index)]))
    return b.ptrtoint(words, I64)


@inline
def release(arena: int) -> None:
    free(Arena(arena).allocation)


@helper
def _restart(arena: Arena, size: int) -> bool:
    """Empty it, and tell whether it could be given this size."""
    arena.used = 0
    if arena.size < size:
        free(arena.allocation)
        size = larger(size, _LEAST_BYTES)
        arena.allocation = malloc(CACHE_LINE + size)
        arena.size = size if arena.allocation else 0
    return arena.size > 0


@helper
def take_bytes(arena: Arena, count: int) -> int:
    """An address at the start of a cache line. It may lie past the arena's end, until the layout is known to fit."""
    address = ((arena.allocation + CACHE_LINE) & -CACHE_LINE) + arena.used
    arena.used += (count + CACHE_LINE - 1) & -CACHE_LINE
    return address


@inline
def take_floats(arena: Arena, count: int) -> Floats:
    return Floats(take_bytes(arena, 4 * count))


def kernel_in_arena(
    lay_out: Callable[[AnyJob, AnyWork, Arena], None], run: Callable[[Queue, AnyJob, AnyWork], None]
) -> Callable[[Queue, AnyJob, Arena], None]:
    """The kernel that gives each thread a workspace, and calls `run`.

    `lay_out` fills the workspace's record with what it takes from the arena, and writes nowhere else. If that was more
    than the arena has, it is called again with a larger one.
    """
    workspace = run.__annotations__["work"]
    record_bytes = size_of(workspace)

    @typed_like(run)
    def kernel(queue: Queue, job: AnyJob, arena: Arena) -> None:
        needed = record_bytes
        while _restart(arena, needed):
            work = workspace(take_bytes(arena, record_bytes))
            lay_out(job, work, arena)
            needed = arena.used
            if needed <= arena.size:
                run(queue, job, work)
                return
        queue.out_of_memory = True

    return kernel
