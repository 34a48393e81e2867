"""One token. The state's rows stream through from where they lie, and every sum has the order of the general case."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import fill
from heedful._cpu.simd.vectors import fma, load, splat, store
from heedful._cpu.target import LANES
from heedful._ops.delta.cpu.job import DeltaJob
from heedful._ops.delta.cpu.tokens import load_segment
from heedful._ops.delta.cpu.workspace import Workspace, address_in


@inline
def is_step(job: DeltaJob, work: Workspace) -> bool:
    has_states = job.state.given and job.new_state.given and job.state.column_stride == 4
    return work.end_token - work.first_token == 1 and has_states and job.value_dim % LANES == 0


@helper
def take_step(job: DeltaJob, work: Workspace, first: int, end: int) -> None:
    """For these columns. The new state may be in the place of the old."""
    load_segment(job, work, work.first_token, 1)
    old = Floats(address_in(job, work, job.state, work.head, work.sequence * job.dim))
    new = Floats(address_in(job, work, job.new_state, work.head, work.sequence * job.dim))
    old_stride, new_stride, written, out = (
        job.state.row_stride // 4,
        job.new_state.row_stride // 4,
        work.errors,
        work.out,
    )
    fill(written, work.width, 0.0)
    fill(out, work.width, 0.0)
    for row in range(job.dim if job.erases else 0):
        source, eraser = old + row * old_stride, splat(work.erasers[row])
        for column in range(first, end, LANES):
            store(written, column, fma(load(source, column), eraser, load(written, column)))
    for column in range(first, end, LANES):
        store(written, column, (load(work.v, column) - load(written, column)) * splat(work.betas[0]))
    for row in range(job.dim):
        source, target = old + row * old_stride, new + row * new_stride
        decay, key, query = splat(work.decays[row]), splat(work.k[row]), splat(work.q[row])
        for column in range(first, end, LANES):
            value = fma(key, load(written, column), load(source, column) * decay)
            store(target, column, value)
            store(out, column, fma(value, query, load(out, column)))
