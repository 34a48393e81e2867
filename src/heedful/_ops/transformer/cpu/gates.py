"""The kernels for gates: those that tell the delta rule how to write, and the one on a mixer's output."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena, take_floats
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.records import Record, record
from heedful._cpu.simd.rows import dot, write_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.steps import on_floats
from heedful._cpu.simd.vectors import absolute, load, maximum, smaller, splat, square_root, store, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.transformer.cpu.job import OutputGateJob, TokensJob, WriteGatesJob
from heedful._ops.transformer.cpu.tokens import address_at, length_of, read_entries, read_unless_padded
from heedful._ops.transformer.spec import NO_NORM

record(WriteGatesJob)
record(OutputGateJob)
_exp, _log1p, _sigmoid = map(on_floats, ("exp", "log1p", "sigmoid"))


@record
class Token(Record):
    x: Floats
    gates: Floats
    factors: Floats
    terms: Floats


@inline
def _lay_out(job: TokensJob, work: Token, arena: Arena) -> None:
    size = whole_vectors(job.features)
    work.x, work.gates = take_floats(arena, size), take_floats(arena, size)
    work.factors, work.terms = take_floats(arena, size), take_floats(arena, size)


@inline
def _positions(job: TokensJob, item: int) -> tuple[int, int, int]:
    """The item's sample, its first position and its end."""
    sample, first = item // job.parts, item % job.parts * job.part_size
    return sample, first, smaller(first + job.part_size, length_of(job, sample))


@helper
def _write_token_gates(job: WriteGatesJob, work: Token, sample: int, position: int) -> None:
    read_unless_padded(job, work.x, job.x, (sample, position, 0), job.features)
    read_unless_padded(job, work.gates, job.decays, (sample, position, 0), job.features)
    for index in range(0, job.features, LANES):
        raw = load(work.gates, index) + load(work.terms, index)
        softplus = maximum(splat(0.0), raw) + _log1p(_exp(splat(0.0) - absolute(raw)))
        store(work.gates, index, splat(0.0) - _exp(load(work.factors, index)) * softplus)
        store(work.x, index, _sigmoid(load(work.x, index)))
    write_row(job.x, address_at(job.x, sample, position, 0), work.x, job.features, 1.0, False)
    write_row(job.decays, address_at(job.decays, sample, position, 0), work.gates, job.features, 1.0, False)


@inline
def _write_gates(queue: Queue, job: WriteGatesJob, work: Token) -> None:
    read_entries(work.factors, job.log_rates, 0, job.features, 0.0)
    read_entries(work.terms, job.decay_bias, 0, job.features, 0.0)
    item = take_item(queue)
    while item >= 0:
        sample, first, end = _positions(job, item)
        for position in range(first, end):
            _write_token_gates(job, work, sample, position)
        item = take_item(queue)


@helper
def _gate_head(job: OutputGateJob, work: Token, place: tuple[int, int, int]) -> None:
    size, has_norm = job.head_dim, job.norm.kind != NO_NORM
    read_unless_padded(job, work.x, job.x, place, size)
    read_unless_padded(job, work.gates, job.gates, place, size)
    inverse = splat(1.0)
    if has_norm:
        inverse = inverse / square_root(splat(dot(work.x, work.x, size)) / splat(size) + splat(job.norm.epsilon))
    for index in range(0, size, LANES):
        gate = load(work.gates, index)
        factor = inverse * load(work.factors, index) * gate if has_norm else inverse
        store(work.x, index, load(work.x, index) * factor * _sigmoid(gate))
    write_row(job.x, address_at(job.x, place[0], place[1], place[2]), work.x, size, 1.0, False)


@inline
def _output_gate(queue: Queue, job: OutputGateJob, work: Token) -> None:
    read_entries(work.factors, job.norm.weight, 0, job.head_dim, 1.0)
    item = take_item(queue)
    while item >= 0:
        sample, first, end = _positions(job, item)
        for position in range(first, end):
            for column in range(0, job.features, job.head_dim):
                _gate_head(job, work, (sample, position, column))
        item = take_item(queue)


write_gates = kernel_in_arena(_lay_out, _write_gates)
output_gate = kernel_in_arena(_lay_out, _output_gate)
