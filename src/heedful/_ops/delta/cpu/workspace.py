"""One thread's scratch memory, the head that it is working on, and moving that head's state in and out."""

from typing import Annotated

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.arena import Arena, take_floats
from heedful._cpu.simd.memory import Floats, Ints, Longs
from heedful._cpu.simd.records import Record, record, start_of_sample
from heedful._cpu.simd.rows import copy, fill, read_row, write_row
from heedful._cpu.simd.vectors import larger, load, smaller, store, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.delta.cpu.job import SEGMENT, STRIP, DeltaJob

record(DeltaJob)


@record
class Workspace(Record):
    sample: int
    sequence: int
    head: int
    first_token: int
    end_token: int
    first_strip: int
    end_strip: int
    first_column: int  # the same strips, in v
    columns: int
    gradient_row: int  # where the part's copy of the gradients starts
    dim: int  # the stride of rows of q and k
    width: int  # and of v: whole strips
    strip_floats: int
    state_floats: int
    state: Floats  # (strips, dim, STRIP)

    # The segment's rows
    q: Floats  # normalised and scaled
    k: Floats
    decays: Floats  # the factors
    erasers: Floats  # k times those, and one more row; zeros if it does not erase
    v: Floats
    errors: Floats  # v less what the state gave for its key
    out: Floats
    betas: Annotated[Floats, SEGMENT]
    q_factors: Annotated[Floats, SEGMENT]  # what normalising multiplied by
    k_factors: Annotated[Floats, SEGMENT]
    is_real: Annotated[Ints, SEGMENT]

    # Only backward
    d_state: Floats
    span_starts: Floats  # checkpoints: whole states
    segment_starts: Floats
    history: Floats  # one strip, before each token of the segment
    d_out: Floats
    sums: Floats  # for each token and row of the state, three sums along the row
    strip_sums: Floats
    rows: Floats  # a token's gradients of q and k


@helper
def lay_out(job: DeltaJob, work: Workspace, arena: Arena) -> None:
    dim, width = whole_vectors(job.dim), (job.value_dim + STRIP - 1) // STRIP * STRIP
    work.dim, work.width, work.strip_floats, work.state_floats = dim, width, job.dim * STRIP, job.dim * width
    work.q, work.k = take_floats(arena, SEGMENT * dim), take_floats(arena, SEGMENT * dim)
    work.decays, work.erasers = take_floats(arena, SEGMENT * dim), take_floats(arena, (SEGMENT + 1) * dim)
    work.v, work.errors = take_floats(arena, SEGMENT * width), take_floats(arena, SEGMENT * width)
    work.out, work.state = take_floats(arena, SEGMENT * width), take_floats(arena, work.state_floats)
    if job.d_out.given:
        work.d_state, work.history = (
            take_floats(arena, work.state_floats),
            take_floats(arena, (SEGMENT + 1) * work.strip_floats),
        )
        work.span_starts = take_floats(arena, (job.length // job.span + 1) * work.state_floats)
        work.segment_starts = take_floats(arena, (smaller(job.length, job.span) // SEGMENT + 1) * work.state_floats)
        work.d_out = take_floats(arena, SEGMENT * width)
        work.sums, work.strip_sums = take_floats(arena, SEGMENT * 3 * dim), take_floats(arena, 4 * dim)
        work.rows = take_floats(arena, 2 * dim)


@helper
def address_in(job: DeltaJob, work: Workspace, operand: Operand, head: int, row: int) -> int:
    start = start_of_sample(operand, job.batch_shape, job.batch_axes, work.sample)
    return start + head * operand.head_stride + row * operand.row_stride


@helper
def select_head(job: DeltaJob, work: Workspace, index: int, part: int) -> None:
    """The tokens lie inside the arrays whatever `bounds` holds."""
    work.head, work.sequence = index % job.heads, index // job.heads % job.sequences
    work.sample, work.first_token, work.end_token = index // (job.heads * job.sequences), 0, job.length
    strips = work.width // STRIP
    work.first_strip, work.end_strip = part * strips // job.parts, (part + 1) * strips // job.parts
    work.first_column, work.gradient_row = work.first_strip * STRIP, part * job.length
    work.columns = smaller(work.end_strip * STRIP, job.value_dim) - work.first_column
    if job.bounds.given:
        address = address_in(job, work, job.bounds, 0, 0) + work.sequence * job.bounds.column_stride
        work.first_token = smaller(larger(Longs(address)[0], 0), job.length)
        work.end_token = smaller(larger(Longs(address + job.bounds.column_stride)[0], work.first_token), job.length)


@helper
def write_columns(job: DeltaJob, work: Workspace, operand: Operand, token: int, row: Floats, factor: float) -> None:
    """The item's own, of a row as wide as v."""
    address = address_in(job, work, operand, work.head, token) + work.first_column * operand.column_stride
    write_row(operand, address, row + work.first_column, work.columns, factor, False)


@helper
def copy_state(work: Workspace, target: Floats, source: Floats) -> None:
    """The item's own strips."""
    first = work.first_strip * work.strip_floats
    copy(target + first, source + first, work.end_strip * work.strip_floats - first)


@inline
def _move_row(target: Floats, source: Floats) -> None:
    store(target, 0, load(source, 0))
    store(target, LANES, load(source, LANES))


@helper
def read_state(job: DeltaJob, work: Workspace, target: Floats, operand: Operand) -> None:
    """Zeros if it is absent."""
    start = address_in(job, work, operand, work.head, work.sequence * job.dim) if operand.given else 0
    for strip in range(work.first_strip, work.end_strip):
        own, count = target + strip * work.strip_floats, smaller(job.value_dim - strip * STRIP, STRIP)
        address = start + strip * STRIP * operand.column_stride
        if operand.given and count == STRIP and operand.column_stride == 4:
            for row in range(job.dim):
                _move_row(own + row * STRIP, Floats(address + row * operand.row_stride))
        else:
            fill(own, work.strip_floats, 0.0)
            for row in range(job.dim if operand.given else 0):
                read_row(own + row * STRIP, operand, address + row * operand.row_stride, count, 1.0)


@helper
def write_state(job: DeltaJob, work: Workspace, operand: Operand, source: Floats) -> None:
    start = address_in(job, work, operand, work.head, work.sequence * job.dim)
    for strip in range(work.first_strip, work.end_strip):
        own, count = source + strip * work.strip_floats, smaller(job.value_dim - strip * STRIP, STRIP)
        for row in range(job.dim):
            address = start + row * operand.row_stride + strip * STRIP * 4
            if count == STRIP:
                _move_row(Floats(address), own + row * STRIP)
            else:
                write_row(operand, address, own + row * STRIP, count, 1.0, False)
