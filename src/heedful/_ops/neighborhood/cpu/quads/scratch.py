"""The scratch memory of a box. A key's *slot* is its index in the halo."""

from typing import NamedTuple

from heedful._cpu.compiler.language import inline
from heedful._cpu.simd.memory import Floats, Ints, address_of
from heedful._cpu.simd.vectors import whole_vectors
from heedful._cpu.target import PANEL
from heedful._ops.attention.cpu.job import AttentionJob
from heedful._ops.attention.cpu.workspace import Workspace
from heedful._ops.neighborhood.cpu.boxes import box_of, map_of
from heedful._ops.neighborhood.cpu.job import QUAD


class Scratch(NamedTuple):
    key_rows: Floats  # (slot, column)
    value_rows: Floats
    key_columns: Floats  # (column, slot)
    tokens: Ints  # of the first section's keys, in the flattened map
    scores: Floats  # (row of the quad, its slots); then the weights
    biases: Floats  # `biases.py` describes these three
    lane_biases: Ints
    section_entries: Ints
    queries: Floats  # only forward: the tile's rows, scaled
    results: Floats  # its rows of the output, or of the queries' gradient
    value_columns: Floats  # the rest only in the backward pass
    d_keys: Floats
    d_values: Floats
    d_scores: Floats
    d_biases: Floats
    end: Floats


@inline
def _scratch_at(job: AttentionJob, address: int, backward: bool) -> Scratch:
    sizes, dim, value_dim = map_of(job), whole_vectors(job.dim), whole_vectors(job.value_dim)
    slots, biases = sizes.halo_slots, sizes.members * sizes.bias_stride
    value_rows = Floats(address) + slots * dim
    key_columns = value_rows + slots * value_dim
    tokens = key_columns + dim * slots
    scores = tokens + sizes.quad_slots
    lane_biases = scores + QUAD * sizes.quad_slots + biases
    queries = lane_biases + PANEL + sizes.quad_slots
    results = queries + (0 if backward else PANEL * dim)
    value_columns = results + PANEL * (dim if backward else value_dim)
    d_keys = value_columns + value_dim * slots
    d_scores = d_keys + (dim + value_dim) * slots
    d_biases = d_scores + QUAD * sizes.quad_slots
    return Scratch(
        Floats(address),
        value_rows,
        key_columns,
        Ints(address_of(tokens)),
        scores,
        scores + QUAD * sizes.quad_slots,
        Ints(address_of(lane_biases)),
        Ints(address_of(lane_biases + PANEL)),
        queries,
        results,
        value_columns,
        d_keys,
        d_keys + dim * slots,
        d_scores,
        d_biases,
        d_biases + biases if backward else value_columns,
    )


@inline
def scratch_of(job: AttentionJob, work: Workspace) -> Scratch:
    return _scratch_at(job, box_of(work).scratch, work.differentiates)


@inline
def forward_bytes(job: AttentionJob) -> int:
    return address_of(_scratch_at(job, 0, False).end)


@inline
def backward_bytes(job: AttentionJob) -> int:
    return address_of(_scratch_at(job, 0, True).end)
