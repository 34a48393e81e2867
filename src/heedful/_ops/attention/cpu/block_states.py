"""Reading a block mask's summary. Its blocks are called *cells* here, since they are not the kernels' own."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.simd.memory import Bytes
from heedful._cpu.simd.vectors import larger, smaller
from heedful._ops.attention.cpu.job import AttentionJob
from heedful._ops.attention.cpu.workspace import Workspace

EMPTY, PARTIAL, FULL = 1, 2, 4  # bits, so that several cells have a set of them


@inline
def state_of(job: AttentionJob, work: Workspace, head: int, row: int, column: int) -> int:
    step = job.blocks.column_stride
    flags = Bytes(work.problem.cells + head * job.blocks.head_stride + row * job.blocks.row_stride + 2 * column * step)
    return EMPTY if not flags[0] else FULL if flags[step] else PARTIAL


@helper
def states_of(job: AttentionJob, work: Workspace, rows: tuple[int, int], column: int) -> int:
    """Of one column's cells, from the first to the last of these rows, in all of the problem's heads."""
    found, first_head = 0, work.problem.kv_head * job.group
    for head in range(first_head, first_head + (job.group if job.blocks.head_stride else 1)):
        for row in range(rows[0], rows[1] + 1):
            found |= state_of(job, work, head, row, column)
    return found


@helper
def live_keys(job: AttentionJob, work: Workspace, rows: tuple[int, int], first: int, end: int) -> tuple[int, int]:
    """This range of keys, without the columns at either end that are empty in all of these rows."""
    low, high = first // job.cell_keys, (end - 1) // job.cell_keys
    while low <= high and states_of(job, work, rows, low) == EMPTY:
        low += 1
    while low < high and states_of(job, work, rows, high) == EMPTY:
        high -= 1
    return larger(first, low * job.cell_keys), smaller(end, (high + 1) * job.cell_keys)


@inline
def chunk_cells(job: AttentionJob, work: Workspace) -> tuple[int, int]:
    """The chunk's first and last row of cells."""
    first, last = work.chunk.first_row // job.group, (work.chunk.first_row + work.chunk.rows - 1) // job.group
    return first // job.cell_queries, last // job.cell_queries


@inline
def next_live_key(job: AttentionJob, work: Workspace, key: int) -> int:
    """From this one on, the first that the chunk may see. Knowing it, a kernel prefetches the right block."""
    if not job.blocks.given or key >= work.chunk.end_key:
        return key
    return smaller(live_keys(job, work, chunk_cells(job, work), key, work.chunk.end_key)[0], work.chunk.end_key)
