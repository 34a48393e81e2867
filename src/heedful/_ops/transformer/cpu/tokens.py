"""Where a token's features lie in the operands, a cache among them."""

from typing import NamedTuple

from heedful._cpu.compiler.language import helper, inline, shared
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.memory import Bytes, Floats, Longs
from heedful._cpu.simd.records import batch_strides, record
from heedful._cpu.simd.rows import fill, read_row, write_row
from heedful._cpu.simd.vectors import smaller
from heedful._ops.transformer.cpu.job import BlocksJob, FinishJob, JoinJob, NormJob, ProjectJob, TokensJob, WeightsJob

for _job in NormJob, WeightsJob, JoinJob, BlocksJob, ProjectJob, FinishJob, TokensJob:
    record(_job)


class Target(NamedTuple):
    """With a `head_dim` it is a cache, (batch, heads, rows, head_dim), whose new rows start at `first_row`."""

    operand: Operand
    head_dim: int
    first_row: int


@inline
def linear_at(job: ProjectJob, index: int) -> WeightsJob:
    return job.first if index == 0 else job.second if index == 1 else job.third


@inline
def target_of(job: ProjectJob, weights: WeightsJob) -> Target:
    if weights.cache_rows.given:
        return Target(weights.target, job.head_dim, Longs(weights.cache_rows.address)[2])
    return Target(weights.target, 0, 0)


@inline
def _place(job: BlocksJob, token: int) -> tuple[int, int]:
    """Its sample and position."""
    if not job.places.given:
        return 0, token
    place = job.places.address + token * job.places.row_stride
    return Longs(place)[0], Longs(place + job.places.column_stride)[0]


@inline
def row_address(job: BlocksJob, operand: Operand, token: int) -> int:
    sample, position = _place(job, token)
    return operand.address + sample * operand.head_stride + position * operand.row_stride


@inline
def length_of(job: TokensJob, sample: int) -> int:
    return Longs(job.bounds.address + sample * batch_strides(job.bounds)[0] + job.bounds.column_stride)[0]


@inline
def address_at(operand: Operand, sample: int, position: int, column: int) -> int:
    return (
        operand.address + sample * operand.head_stride + position * operand.row_stride + column * operand.column_stride
    )


@helper
def read_unless_padded(
    job: TokensJob, target: Floats, operand: Operand, place: tuple[int, int, int], count: int
) -> None:
    """`place` is a sample, a position and a column. Padding may never have been written."""
    (sample, position, column), mask = place, job.key_mask
    if mask.given and not Bytes(mask.address + sample * batch_strides(mask)[0])[position * mask.column_stride]:
        fill(target, count, 0.0)
    else:
        read_row(target, operand, address_at(operand, sample, position, column), count, 1.0)


@shared
def write_token(job: BlocksJob, target: Target, token: int, first_column: int, source: Floats, count: int) -> None:
    out, head_dim, first_row = target
    if head_dim == 0:
        write_row(out, row_address(job, out, token) + first_column * out.column_stride, source, count, 1.0, False)
        return
    sample, position = _place(job, token)
    row, done = out.address + sample * batch_strides(out)[0] + (first_row + position) * out.row_stride, 0
    while done < count:
        head, column = (first_column + done) // head_dim, (first_column + done) % head_dim
        size = smaller(count - done, head_dim - column)
        write_row(out, row + head * out.head_stride + column * out.column_stride, source + done, size, 1.0, False)
        done += size


@shared
def read_entries(target: Floats, vector: Operand, first: int, count: int, otherwise: float) -> None:
    """Of a vector that may be absent."""
    if vector.given:
        read_row(target, vector, vector.address + first * vector.column_stride, count, 1.0)
    else:
        fill(target, count, otherwise)
