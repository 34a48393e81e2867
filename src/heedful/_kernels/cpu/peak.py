"""The processor's ceiling: a kernel of nothing but fused multiply-adds."""

from typing import NamedTuple

from heedful._kernels.cpu.jobs import Operand, operand, pack
from heedful._kernels.cpu.kernel import Kernel
from heedful._kernels.cpu.launch import Plan, launch
from heedful._kernels.cpu.layouts import Memory, result
from heedful._kernels.cpu.target import LANES

PEAK = Kernel("heedful._kernels.cpu.peak_kernel", "fma_peak")
_CHAINS, _STEPS, _ITEMS_PER_THREAD = 12, 200_000, 32


class PeakJob(NamedTuple):
    steps: int
    sums: Operand  # one vector per item; storing them keeps the work from being optimised away


def multiply_add(memory: Memory) -> int:
    """Keep all threads multiplying for some tens of milliseconds, and return how many FLOPs that was."""
    items, item_flops = _ITEMS_PER_THREAD * memory.threads(), 2 * _CHAINS * LANES * _STEPS
    sums = result((1, items, LANES), "float32")
    plan = Plan(PEAK, [sums], [pack(PeakJob(_STEPS, operand(sums.layout)))], items, item_flops, memory.threads())
    launch(plan, memory, ())
    return items * item_flops
