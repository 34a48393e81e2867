"""The processor's ceiling: a kernel of nothing but fused multiply-adds."""

from collections.abc import Mapping

from heedful._core.operands import ArrayType
from heedful._cpu.runtime.jobs import Job, Operand
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.launch import Memory
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.programs import Program, Stage
from heedful._cpu.target import LANES

PEAK = Kernel("heedful._cpu.products.peak_kernel", "fma_peak")
_CHAINS, _STEPS, _ITEMS_PER_THREAD = 12, 200_000, 32
_ITEM_FLOPS = 2 * _CHAINS * LANES * _STEPS


class PeakJob(Job):
    steps: int
    sums: Operand  # one vector per item; storing them keeps the work from being optimised away


def _plan(types: Mapping[str, ArrayType], threads: int) -> Program:
    items = _ITEMS_PER_THREAD * threads
    return Program([Stage(PEAK, PeakJob(steps=_STEPS), items, _ITEM_FLOPS)], {"sums": result((items, LANES))}, threads)


def multiply_add(memory: Memory) -> int:
    """Keep all threads multiplying for some tens of milliseconds, and return how many FLOPs that was."""
    return len(memory.launch(_plan, {})["sums"]) * _ITEM_FLOPS
