"""Calling the routines of a score or mask function for the current tile."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Callee, Operand
from heedful._cpu.runtime.runner import call_kernel
from heedful._cpu.simd.memory import Floats, Ints, Longs
from heedful._cpu.simd.records import address_of_record
from heedful._cpu.simd.vectors import Vec, lane_maximum, lane_numbers, signed_to_floats
from heedful._cpu.target import LANES
from heedful._ops.attention.cpu.job import AttentionJob, BackwardJob
from heedful._ops.attention.cpu.workspace import RoutineArguments, Tile, Workspace, sample_address

address_of_arguments = address_of_record(RoutineArguments)


@helper
def read_indices(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    """Spare lanes repeat the last row. Routines take short cuts by what the lanes hold, so junk would vary bits."""
    address = sample_address(job, work, job.indices)
    work.routine.sample = Longs(address)[0]
    for lane in range(tile.count, tile.width):
        tile.queries[lane], tile.heads[lane] = tile.queries[tile.count - 1], tile.heads[tile.count - 1]
    for lane in range(tile.width):
        tile.head_indices[lane] = Longs(
            address + tile.heads[lane] * job.indices.head_stride + job.indices.column_stride
        )[0]


@helper
def _call(job: AttentionJob, work: Workspace, tile: Tile, routine: Callee, floats: Operand, integers: Operand) -> None:
    a = work.routine
    a.floats, a.float_stride = sample_address(job, work, floats), floats.column_stride
    a.integers, a.integer_stride = sample_address(job, work, integers), integers.column_stride
    a.row_count, a.width, a.queries, a.heads = tile.count, tile.width, tile.queries, tile.head_indices
    a.key_count, a.keys = work.seen.count, work.block.slot_keys + work.seen.first
    call_kernel(routine, address_of_arguments(a))


@helper
def note_fault(address: int, is_faulty: Vec, queries: Ints, key: int) -> None:
    """`is_faulty` is 1 or 0 for a vector of queries. A pair is one word, so that threads cannot mix theirs."""
    last = lane_maximum(is_faulty * signed_to_floats(lane_numbers()))
    for lane in range(LANES):
        if lane == last:
            Longs(address)[0] = 1 + (queries[lane] << 32) + key


@inline
def call_mask_routine(job: AttentionJob, work: Workspace, tile: Tile, results: Floats) -> None:
    a = work.routine
    a.last_float, a.last_integer, a.results = job.last_mask_float, job.last_mask_integer, results
    _call(job, work, tile, job.mask_routine, job.mask_floats, job.mask_integers)


@inline
def call_score_routine(job: AttentionJob, work: Workspace, tile: Tile, routine: Callee) -> None:
    """The caller has set the panels."""
    work.routine.last_float, work.routine.last_integer = job.last_score_float, job.last_score_integer
    _call(job, work, tile, routine, job.score_floats, job.score_integers)


@helper
def call_backward_routine(job: BackwardJob, work: Workspace, tile: Tile) -> None:
    """Each item adds to a copy of the table's gradient that no other item of its stage has."""
    sums, work.routine.d_floats, work.routine.scores = job.d_score_floats, 0, work.unmodified
    if sums.given:
        own = work.problem.kv_head * sums.head_stride + work.part * sums.row_stride
        work.routine.d_floats = sample_address(job, work, sums) + own
    call_score_routine(job, work, tile, job.backward_routine)
