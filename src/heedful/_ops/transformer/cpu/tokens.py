"""What the two kernels share: where a token's features lie in the operands, calling routines, and taking passes."""

from collections.abc import Callable
from typing import TypeVar

from heedful._cpu.compiler.language import I64, Builder, inline, primitive, shared, typed_like
from heedful._cpu.runtime.jobs import Extension, Numbers, Operand
from heedful._cpu.runtime.runner import call_kernel
from heedful._cpu.simd.memory import Floats, Longs, address_of
from heedful._cpu.simd.records import batch_strides, extension_as, jobs_as, record
from heedful._cpu.simd.rows import fill, read_row, write_row
from heedful._cpu.simd.vectors import smaller
from heedful._ops.transformer.cpu.job import GROUP_WORDS, WRITE, CodebookJob, PassJob, RowsJob, StepJob

AnyWork = TypeVar("AnyWork")
_step_at, _pass_at = jobs_as(StepJob), jobs_as(PassJob)
_codebook = extension_as(CodebookJob)
record(RowsJob)
UNITS, WIDTH, POINTERS = range(3)  # the words of a routine's argument


@primitive
def _address_of_numbers(b: Builder, numbers: Numbers) -> int:
    return b.ptrtoint(numbers, I64)


@inline
def tables_of(codebook: Extension) -> int:
    """Their address, which means nothing if the job has none."""
    return _address_of_numbers(_codebook(codebook).tables)


@inline
def group_at(job: RowsJob, index: int) -> tuple[int, int, int]:
    """Its expert, its first pair, and how many it has."""
    words = Longs(job.groups.address) + GROUP_WORDS * index
    return words[0], words[1], words[2]


@inline
def _place(job: RowsJob, token: int) -> tuple[int, int]:
    """Its sample and position."""
    if not job.places.given:
        return 0, token
    place = job.places.address + token * job.places.row_stride
    return Longs(place)[0], Longs(place + job.places.column_stride)[0]


@inline
def row_address(job: RowsJob, operand: Operand, token: int) -> int:
    sample, position = _place(job, token)
    return operand.address + sample * operand.head_stride + position * operand.row_stride


@shared
def write_token(job: RowsJob, step: StepJob, token: int, first_column: int, source: Floats, count: int) -> None:
    out, head_dim = step.operand, step.head_dim
    if head_dim == 0:
        write_row(out, row_address(job, out, token) + first_column * out.column_stride, source, count, 1.0, False)
        return
    (sample, position), first_row = _place(job, token), Longs(row_address(job, step.cache_rows, token))[0]
    row, done = out.address + sample * batch_strides(out)[0] + (first_row + position) * out.row_stride, 0
    while done < count:
        head, column = (first_column + done) // head_dim, (first_column + done) % head_dim
        size = smaller(count - done, head_dim - column)
        write_row(out, row + head * out.head_stride + column * out.column_stride, source + done, size, 1.0, False)
        done += size


@shared
def read_entries(target: Floats, vector: Operand, expert: int, first: int, count: int, otherwise: float) -> None:
    """Of a vector that may be absent, or may be one for each expert."""
    if vector.given:
        read_row(target, vector, vector.address + expert * vector.row_stride + first * vector.column_stride, count, 1.0)
    else:
        fill(target, count, otherwise)


@inline
def call_routine(step: StepJob, argument: int, frame: Floats, entries: Floats, first: int, spacing: int) -> None:
    """For one frame, whose features lie `spacing` floats apart. The caller has set the argument's other words."""
    for slot in range(step.size):
        offset = step.places[3 * slot + 1] + first * step.places[3 * slot + 2]
        start = entries + offset if step.places[3 * slot] else frame + offset * spacing
        Longs(argument)[POINTERS + slot] = address_of(start)
    call_kernel(step.routine, argument)


def taking_passes(
    take_step: Callable[[RowsJob, AnyWork, StepJob, int, int], None],
) -> Callable[[RowsJob, AnyWork, int, bool], None]:
    """`take_step` gets a slice's first unit, and how many it has."""

    @inline
    @typed_like(take_step)
    def take_passes(job: RowsJob, work: AnyWork, part: int, is_new_block: bool) -> None:
        """Every thread repeats the work on whole rows, which saves a stage. One of them writes its results."""
        for index in range(job.pass_count):
            each = _pass_at(job.passes, index)
            start, end = (0, 0 + is_new_block) if each.is_whole else (each.bounds[part], each.bounds[part + 1])
            for first in range(start, end, each.slice_units):
                for number in range(each.step_count):
                    step = _step_at(each.steps, number)
                    if not (each.is_whole and step.kind == WRITE and part > 0):
                        take_step(job, work, step, first, smaller(end - first, each.slice_units))

    return take_passes
