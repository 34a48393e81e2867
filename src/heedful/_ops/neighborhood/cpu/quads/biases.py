"""Which keys each query sees, and `rpb`.

A box's rows repeat along its first axis: each place there has the same *members*, one for each head of each query in
the box's section. A member has one row of biases, with a halo's section for each distance along the first axis. It
holds `rpb` or 0, and -inf for the keys that the other axes hide. So a query's biases for a range of slots are adjacent.
"""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.simd.functions import INFINITY
from heedful._cpu.simd.rows import copy
from heedful._cpu.target import PANEL
from heedful._ops.attention.cpu.job import AttentionJob
from heedful._ops.attention.cpu.workspace import Tile, Workspace
from heedful._ops.neighborhood.cpu.boxes import Box, axis_at, box_of, map_of, reach_at, section_size
from heedful._ops.neighborhood.cpu.halo import entry_of_key
from heedful._ops.neighborhood.cpu.job import QUAD
from heedful._ops.neighborhood.cpu.quads.scratch import scratch_of
from heedful._ops.neighborhood.cpu.quads.staging import place_at, ring_starts

_HIDDEN = -1
_MARGIN = QUAD - 1  # sections on each side, which only other queries of a quad see


@inline
def _members(job: AttentionJob, box: Box) -> int:
    return box.queries[1] * box.queries[2] * job.group


@helper
def _list_entries(job: AttentionJob, work: Workspace, member: int) -> None:
    """For each key of a section, the member's entry in `rpb` at the least distance."""
    box, reach, entries = box_of(work), reach_at(work, 0), scratch_of(job, work).section_entries
    own = reach.entries[member] + box.first_query[0] * axis_at(job, 0).entry_step
    y_start, z_start = ring_starts(box)
    for b in range(box.keys[1]):
        y = place_at(box, 1, y_start, b)
        sees_line = 0 <= y - reach.firsts[PANEL + member] < reach.widths[PANEL + member]
        for c in range(box.keys[2]):
            z = place_at(box, 2, z_start, c)
            sees = sees_line and 0 <= z - reach.firsts[2 * PANEL + member] < reach.widths[2 * PANEL + member]
            entries[b * box.keys[2] + c] = own + entry_of_key(job, 1, y) + entry_of_key(job, 2, z) if sees else _HIDDEN


@helper
def fill_biases(job: AttentionJob, work: Workspace) -> None:
    box, axis, scratch = box_of(work), axis_at(job, 0), scratch_of(job, work)
    section, entries, table, plain = section_size(box), scratch.section_entries, box.rpb, scratch.scores
    for member in range(_members(job, box)):
        _list_entries(job, work, member)
        for key in range(section):
            plain[key] = -INFINITY if entries[key] == _HIDDEN else 0.0
        for distance in range(2 * axis.kernel - 1):
            biases = scratch.biases + member * map_of(job).bias_stride + (_MARGIN + distance) * section
            copy(biases, plain, section)
            for key in range(section if map_of(job).rpb.given else 0):
                if entries[key] != _HIDDEN:
                    biases[key] = table[entries[key] + distance * axis.entry_step]


@helper
def add_to_entries(job: AttentionJob, work: Workspace) -> None:
    """The reverse of `fill_biases`, for their gradients."""
    box, axis, scratch = box_of(work), axis_at(job, 0), scratch_of(job, work)
    section, entries, table = section_size(box), scratch.section_entries, box.d_rpb
    for member in range(_members(job, box)):
        _list_entries(job, work, member)
        for distance in range(2 * axis.kernel - 1):
            gradients = scratch.d_biases + member * map_of(job).bias_stride + (_MARGIN + distance) * section
            for key in range(section):
                if entries[key] != _HIDDEN:
                    table[entries[key] + distance * axis.entry_step] += gradients[key]


@helper
def place_biases(job: AttentionJob, work: Workspace, tile: Tile, index: int) -> None:
    """For each lane of the tile at `index`, note where its bias for slot 0 would lie."""
    box, lane_biases, first_row = box_of(work), scratch_of(job, work).lane_biases, index * map_of(job).tile_rows
    members, section = _members(job, box), section_size(box)
    member, query = first_row % members, box.first_query[0] + first_row // members
    distance = box.first_key[0] - query + axis_at(job, 0).kernel - 1
    for lane in range(tile.count):
        lane_biases[lane] = member * map_of(job).bias_stride + (_MARGIN + distance) * section
        member += 1
        if member == members:
            member, distance = 0, distance - 1
