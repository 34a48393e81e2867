"""Running a plan: allocate its results, put the addresses in its jobs, and take the threads through the items."""

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from heedful._kernels.cpu.jobs import PackedJob, Queue
from heedful._kernels.cpu.kernel import Kernel
from heedful._kernels.cpu.layouts import Memory, Result
from heedful._kernels.cpu.threads import run_on_threads
from heedful._spec.arrays import Array

FLOPS_PER_LAUNCH = 1e10  # per thread, about 0.2 s: then the kernel returns, so that Python can act on Ctrl-C
PLANS_KEPT = 128
_FLOPS_WORTH_A_THREAD = 5e5
_NEXT_ITEM, END_ITEM, THREADS, _OUT_OF_MEMORY = range(len(Queue.__annotations__))


class Plan(NamedTuple):
    """All that a call needs but addresses. Its jobs run one after the other, each over all the items."""

    kernel: Kernel
    results: Sequence[Result | None]
    jobs: Sequence[PackedJob]
    items: int
    item_flops: float
    threads: int

    @property
    def useful_threads(self) -> int:
        return self.threads if self.items > 1 and self.items * self.item_flops > _FLOPS_WORTH_A_THREAD else 1


class Stager:
    """A front end whose arrays will exist only when a compiled program runs. It puts plans into that program."""

    def layout_of(self, array: Array) -> tuple[Any, ...]:
        raise NotImplementedError

    def threads(self) -> int:
        raise NotImplementedError

    def stage(self, plan: Plan, inputs: Sequence[Array], later_inputs: Sequence[Array]) -> list[Array]:
        raise NotImplementedError


Launcher = Memory | Stager


def launch(plan: Plan, memory: Launcher, inputs: Sequence[Array], later_inputs: Sequence[Array] = ()) -> list[Array]:
    """The plan's results. In its jobs' fields, they come between the two kinds of inputs."""
    if isinstance(memory, Stager):
        return memory.stage(plan, inputs, later_inputs)
    results = [wanted and memory.allocate(*wanted) for wanted in plan.results]
    run(plan, (*inputs, *results, *later_inputs), memory)
    return results


def run(plan: Plan, arrays: Sequence[Array], memory: Memory) -> None:
    """`arrays` are the jobs' operands in the order of their fields; those that are None are skipped."""
    if plan.items == 0:
        return
    addresses = [memory.address_of(given) for given in arrays if given is not None]
    function, items, threads = plan.kernel.load(), plan.items, plan.useful_threads
    openmp_parallel = memory.openmp_parallel() if threads > 1 else None
    items_per_launch = threads * (1 + int(FLOPS_PER_LAUNCH / (plan.item_flops + 1)))
    for job in plan.jobs:
        words = array.array("q", job.data)
        for word, address in zip(job.address_words, addresses, strict=True):
            words[word] = address
        words[THREADS] = threads
        for first in range(0, items, items_per_launch):
            words[_NEXT_ITEM], words[END_ITEM] = first, min(first + items_per_launch, items)
            run_on_threads(function, words.buffer_info()[0], threads, openmp_parallel)
            if words[_OUT_OF_MEMORY]:
                raise MemoryError(f"{plan.kernel.name} could not allocate its scratch memory")
