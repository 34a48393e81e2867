"""The host's side of scaling rows to unit length. An item is a run of one head's rows."""

import math
from collections.abc import Collection

from heedful._core.operation import Wanted
from heedful._core.strides import ceil_div
from heedful._cpu.runtime.jobs import Job, Numbers
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.plans import Plans, output_results
from heedful._cpu.runtime.programs import Program, Stage
from heedful._ops.cosine.spec import SIGNATURE, UnitRowsCall

UNIT_ROWS = Kernel("heedful._ops.cosine.cpu.rows", "unit_rows")
_ITEM_ROWS = 512
_FLOPS_PER_ELEMENT = 50  # about what could be done while it moves through memory


class RowsJob(Job, operands=(*SIGNATURE.inputs, *SIGNATURE.outputs, *SIGNATURE.gradients)):
    batch_shape: Numbers  # innermost first
    batch_axes: int
    heads: int
    tokens: int
    dim: int
    parts: int  # items for each head


def _stage(call: UnitRowsCall) -> Stage:
    *batch, heads, tokens, dim = call.rows.shape
    parts = ceil_div(tokens, _ITEM_ROWS)
    job = RowsJob(
        batch_shape=Numbers(batch[::-1]), batch_axes=len(batch), heads=heads, tokens=tokens, dim=dim, parts=parts
    )
    return Stage(UNIT_ROWS, job, math.prod(batch) * heads * parts, _FLOPS_PER_ELEMENT * min(tokens, _ITEM_ROWS) * dim)


def _plan_forward(call: UnitRowsCall, wanted: Wanted, threads: int, facts: None) -> Program:
    return Program([_stage(call)], output_results(SIGNATURE, call, wanted), threads)


def _plan_backward(call: UnitRowsCall, saved: Collection[str], wanted: Wanted, threads: int, facts: None) -> Program:
    return Program([_stage(call)], {"d_rows": result(call.rows.shape, call.rows.dtype, call.heads_last)}, threads)


PLANS = Plans(SIGNATURE, _plan_forward, _plan_backward)
