"""The processor's ceiling: a kernel of nothing but one product's multiply-adds."""

from collections.abc import Mapping

from heedful._core.operands import ArrayType
from heedful._cpu.products.choice import ELEMENTS_PER_WORD, PRODUCTS
from heedful._cpu.runtime.jobs import Job, Operand
from heedful._cpu.runtime.kernel import variants_of
from heedful._cpu.runtime.launch import Memory
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.programs import Program, Stage
from heedful._cpu.target import LANES

PEAK = variants_of("heedful._cpu.products.peak_kernel", "fma_peak", PRODUCTS)
_CHAINS, _STEPS, _ITEMS_PER_THREAD = 12, 200_000, 32
_ITEM_FLOPS = 2 * _CHAINS * LANES * _STEPS


class PeakJob(Job):
    steps: int
    sums: Operand  # one vector per item; storing them keeps the work from being optimised away


def _plan(types: Mapping[str, ArrayType], threads: int, product: str) -> Program:
    items = _ITEMS_PER_THREAD * threads
    return Program(
        [Stage(PEAK[product], PeakJob(steps=_STEPS), items, _ITEM_FLOPS)], {"sums": result((items, LANES))}, threads
    )


def multiply_add(memory: Memory, product: str = "float32") -> int:
    """Keep all threads multiplying for some tens of milliseconds, and return how many operations that was."""
    return len(memory.launch(_plan, {}, product)["sums"]) * _ITEM_FLOPS * ELEMENTS_PER_WORD[product]
