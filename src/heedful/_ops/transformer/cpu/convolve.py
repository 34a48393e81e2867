"""The kernel for a short causal convolution. An item takes some features of one sample through all its tokens."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena, take_floats
from heedful._cpu.simd.memory import CACHE_LINE, Floats, prefetch
from heedful._cpu.simd.records import Record, record
from heedful._cpu.simd.rows import fill, read_row, write_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import fma, load, smaller, store
from heedful._cpu.target import LANES
from heedful._ops.transformer.cpu.job import ConvolveJob

record(ConvolveJob)
_ROWS_AHEAD = 8  # rows lie too far apart for the processor to guess


@record
class Window(Record):
    taps: Floats  # (width, part_size), the oldest input's first
    inputs: Floats  # the same; a ring, in which position p has row p % width
    row: Floats  # outputs, or (part_size, width) as the operands have it


@inline
def _lay_out(job: ConvolveJob, work: Window, arena: Arena) -> None:
    size = job.width * job.part_size
    work.taps, work.inputs, work.row = take_floats(arena, size), take_floats(arena, size), take_floats(arena, size)


@inline
def _address_at(operand: Operand, sample: int, row: int, column: int) -> int:
    return operand.address + sample * operand.head_stride + row * operand.row_stride + column * operand.column_stride


@helper
def _read_transposed(
    job: ConvolveJob, work: Window, target: Floats, operand: Operand, address: int, count: int
) -> None:
    width, stride, source = job.width, job.part_size, work.row
    read_row(source, operand, address, count * width, 1.0)
    for tap in range(width):
        for feature in range(count):
            target[tap * stride + feature] = source[feature * width + tap]


@helper
def _write_past(job: ConvolveJob, work: Window, address: int, count: int, length: int) -> None:
    width, target = job.width, work.row
    for tap in range(width):
        source = work.inputs + (length + tap) % width * job.part_size
        for feature in range(count):
            target[feature * width + tap] = source[feature]
    write_row(job.past, address, target, count * width, 1.0, False)


@inline
def _convolve_token(job: ConvolveJob, work: Window, position: int, count: int) -> None:
    out = work.row
    fill(out, count, 0.0)
    for tap in range(job.width):
        taps, inputs = work.taps + tap * job.part_size, work.inputs + (position + 1 + tap) % job.width * job.part_size
        for index in range(0, count, LANES):
            store(out, index, fma(load(taps, index), load(inputs, index), load(out, index)))


@helper
def _run_item(job: ConvolveJob, work: Window, sample: int, first: int) -> None:
    count, length = smaller(job.features - first, job.part_size), job.tokens // job.samples
    fill(work.taps, job.width * job.part_size, 0.0)
    fill(work.inputs, job.width * job.part_size, 0.0)
    _read_transposed(job, work, work.taps, job.taps, _address_at(job.taps, 0, first, 0), count)
    if job.past.given:
        _read_transposed(job, work, work.inputs, job.past, _address_at(job.past, sample, first, 0), count)
    for position in range(length):
        address = _address_at(job.x, sample, position, first)
        for offset in range(0, count * job.x.column_stride, CACHE_LINE):
            prefetch(address + _ROWS_AHEAD * job.x.row_stride + offset)
        read_row(work.inputs + position % job.width * job.part_size, job.x, address, count, 1.0)
        _convolve_token(job, work, position, count)
        write_row(job.x, address, work.row, count, 1.0, False)
    if job.past.given:
        _write_past(job, work, _address_at(job.past, sample, first, 0), count, length)


@inline
def _run(queue: Queue, job: ConvolveJob, work: Window) -> None:
    item = take_item(queue)
    while item >= 0:
        _run_item(job, work, item // job.parts, item % job.parts * job.part_size)
        item = take_item(queue)


convolve = kernel_in_arena(_lay_out, _run)
