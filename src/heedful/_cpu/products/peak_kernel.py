"""The compiled half of `peak.py`, and the smallest example of a kernel."""

from heedful._cpu.compiler.language import inline
from heedful._cpu.products.peak import PeakJob
from heedful._cpu.products.product import multiply_add
from heedful._cpu.runtime.jobs import Queue
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.records import record
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import Vec, splat, store
from heedful._cpu.target import LANES

record(PeakJob)


@inline
def _advance(x: Vec, a: Vec, b: Vec, c: Vec, d: Vec) -> tuple[Vec, Vec, Vec, Vec]:
    return multiply_add(x, a, a), multiply_add(x, b, b), multiply_add(x, c, c), multiply_add(x, d, d)


def fma_peak(queue: Queue, job: PeakJob) -> None:
    x = splat(1.0) / splat(job.steps)  # with a constant, the compiler could work out the result
    item = take_item(queue)
    while item >= 0:
        # Twelve chains hide the latency. They start apart, or the compiler would merge them.
        a, b, c, d = splat(2.0), splat(3.0), splat(4.0), splat(5.0)
        e, f, g, h = splat(6.0), splat(7.0), splat(8.0), splat(9.0)
        i, j, k, m = splat(10.0), splat(11.0), splat(12.0), splat(13.0)
        for _ in range(job.steps):
            a, b, c, d = _advance(x, a, b, c, d)
            e, f, g, h = _advance(x, e, f, g, h)
            i, j, k, m = _advance(x, i, j, k, m)
        store(Floats(job.sums.address), item * LANES, a + b + c + d + e + f + g + h + i + j + k + m)
        item = take_item(queue)
