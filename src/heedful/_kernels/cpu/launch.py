"""Running a plan: allocate its results, put the addresses in its jobs, and take the threads through the items."""

import array
from collections.abc import Sequence
from typing import NamedTuple

from heedful._kernels.cpu.jobs import PackedJob, Queue
from heedful._kernels.cpu.kernel import Kernel
from heedful._kernels.cpu.layouts import Memory, Result
from heedful._kernels.cpu.threads import run_on_threads
from heedful._spec.arrays import Array

FLOPS_PER_LAUNCH = 1e10  # per thread, about 0.2 s: then the kernel returns, so that Python can act on Ctrl-C
PLANS_KEPT = 128
_FLOPS_WORTH_A_THREAD = 5e5
_NEXT_ITEM, _END_ITEM, _THREADS, _OUT_OF_MEMORY = range(len(Queue.__annotations__))


class Plan(NamedTuple):
    """All that a call needs but addresses. Its jobs run one after the other, each over all the items."""

    kernel: Kernel
    results: Sequence[Result | None]
    jobs: Sequence[PackedJob]
    items: int
    item_flops: float
    threads: int


def allocate(plan: Plan, memory: Memory) -> list[Array]:
    return [wanted and memory.allocate(*wanted) for wanted in plan.results]


def run(plan: Plan, arrays: Sequence[Array], memory: Memory) -> None:
    """`arrays` are the jobs' operands in the order of their fields; those that are None are skipped."""
    if plan.items == 0:
        return
    addresses = [memory.address_of(given) for given in arrays if given is not None]
    function, items = plan.kernel.load(), plan.items
    threads = plan.threads if items > 1 and items * plan.item_flops > _FLOPS_WORTH_A_THREAD else 1
    openmp_parallel = memory.openmp_parallel() if threads > 1 else None
    items_per_launch = threads * (1 + int(FLOPS_PER_LAUNCH / (plan.item_flops + 1)))
    for job in plan.jobs:
        words = array.array("q", job.data)
        for word, address in zip(job.address_words, addresses, strict=True):
            words[word] = address
        words[_THREADS] = threads
        for first in range(0, items, items_per_launch):
            words[_NEXT_ITEM], words[_END_ITEM] = first, min(first + items_per_launch, items)
            run_on_threads(function, words.buffer_info()[0], threads, openmp_parallel)
            if words[_OUT_OF_MEMORY]:
                raise MemoryError(f"{plan.kernel.name} could not allocate its scratch memory")
