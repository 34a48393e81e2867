"""Walking an item's boxes, and dealing a box's queries into tiles."""

from collections.abc import Callable
from typing import Annotated

from heedful._cpu.compiler.language import helper, inline, typed_like
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import Arena
from heedful._cpu.simd.memory import CACHE_LINE, Floats, Ints, Longs
from heedful._cpu.simd.records import Record, extension_as, record, records_in_numbers, size_of
from heedful._cpu.simd.rows import fill, read_row
from heedful._cpu.simd.vectors import larger, smaller, whole_vectors
from heedful._cpu.target import PANEL
from heedful._ops.attention.cpu.job import BLOCK_KEYS, AttentionJob
from heedful._ops.attention.cpu.tiles import read_head_options
from heedful._ops.attention.cpu.workspace import (
    AnyJob,
    Workspace,
    kernel_over,
    no_extension,
    sample_address,
    select_problem,
    tile_at,
)
from heedful._ops.neighborhood.cpu.job import Axis, MapJob

_axis_in, _as_map_job = records_in_numbers(Axis), extension_as(MapJob)


@record
class Box(Record):
    """For each axis, in *places*, which count along the current lattice."""

    lattice: Annotated[Longs, 3]  # the index of its first place in the map
    places: Annotated[Longs, 3]
    first_query: Annotated[Longs, 3]
    queries: Annotated[Longs, 3]
    first_key: Annotated[Longs, 3]
    keys: Annotated[Longs, 3]
    follows: bool  # the item's last box had the same lattice, and the same range on the first axis
    slot_places: Annotated[Ints, 3 * BLOCK_KEYS]  # (axis, slot)
    slot_entries: Annotated[Ints, BLOCK_KEYS]  # a pair's entry in `rpb` is its slot's plus its lane's
    pair_entries: Annotated[Ints, BLOCK_KEYS * PANEL]  # a panel of those, which `hide_others` fills

    next_box: int  # about how many tokens on the next box lies
    part: int
    gradient_row: int  # where its copy of the keys' gradients starts
    rpb: Floats  # the tables of the problem's heads, then one spare entry per lane, for hidden pairs
    d_rpb: Floats
    t_rpb: Floats
    spare_entry: int
    scratch: int  # the address of the room that the kernel asked for


@record
class Reach(Record):
    """What a tile's queries see."""

    first: int  # the range of the halo that any of them does
    end: int
    firsts: Annotated[Ints, 3 * PANEL]  # (axis, lane)
    widths: Annotated[Ints, 3 * PANEL]
    entries: Annotated[Ints, PANEL]


_BOX_BYTES, _REACH_BYTES = size_of(Box), size_of(Reach)


@inline
def map_of(job: AttentionJob) -> MapJob:
    return _as_map_job(job.extension)


@inline
def axis_at(job: AttentionJob, index: int) -> Axis:
    return _axis_in(map_of(job).axes, index)


@inline
def box_of(work: Workspace) -> Box:
    return Box(work.extension)


@inline
def reach_at(work: Workspace, index: int) -> Reach:
    return Reach(work.extension + _BOX_BYTES + index * _REACH_BYTES)


@inline
def section_size(box: Box) -> int:
    """The halo's keys at one place on the first axis."""
    return box.keys[1] * box.keys[2]


@inline
def token_offset(job: AttentionJob, box: Box, index: int, place: int) -> int:
    """What a place on one axis adds to a token's index in the flattened map."""
    axis = axis_at(job, index)
    return (box.lattice[index] + place * axis.dilation) * axis.token_step


@inline
def _window(axis: Axis, places: int, place: int) -> tuple[int, int]:
    """The first key that a query sees, and the one after its last: `spec.key_range`."""
    block = place if axis.stride == 1 else place // axis.stride * axis.stride
    if axis.causal:
        return larger(smaller(block + axis.stride, places) - axis.kernel, 0), place + 1
    first = smaller(larger(block + axis.stride // 2 - axis.kernel // 2, 0), places - axis.kernel)
    return first, first + axis.kernel


@helper
def _select_range(job: AttentionJob, box: Box, index: int, first: int, end: int) -> None:
    axis, places = axis_at(job, index), box.places[index]
    box.first_query[index], box.queries[index] = first, smaller(axis.box, end - first)
    box.first_key[index] = _window(axis, places, first)[0]
    box.keys[index] = _window(axis, places, first + box.queries[index] - 1)[1] - box.first_key[index]
    if map_of(job).in_quads and index > 0:  # their sections keep one size, at the borders too
        box.keys[index] = smaller(axis.kernel + axis.box - 1, places)
        box.first_key[index] = smaller(box.first_key[index], places - box.keys[index])


@inline
def _place_lane(job: AttentionJob, box: Box, reach: Reach, lane: int, index: int, place: int) -> tuple[int, int]:
    """Note the lane's window on one axis. Return what the place adds to its token, and takes from its entry."""
    axis = axis_at(job, index)
    first, end = _window(axis, box.places[index], place)
    reach.firsts[index * PANEL + lane], reach.widths[index * PANEL + lane] = first, end - first
    return token_offset(job, box, index, place), place * axis.entry_step


@helper
def _deal_tiles(job: AttentionJob, work: Workspace) -> None:
    box, group = box_of(work), job.group
    rows, section = box.queries[0] * box.queries[1] * box.queries[2] * group, section_size(box)
    work.chunk.tiles = (rows + map_of(job).tile_rows - 1) // map_of(job).tile_rows
    outer = middle = inner = member = 0
    for index in range(work.chunk.tiles):
        tile, reach = tile_at(work, index), reach_at(work, index)
        tile.count = smaller(rows - index * map_of(job).tile_rows, map_of(job).tile_rows)
        tile.width = whole_vectors(tile.count)
        for lane in range(tile.count):
            a, a_entry = _place_lane(job, box, reach, lane, 0, box.first_query[0] + outer)
            b, b_entry = _place_lane(job, box, reach, lane, 1, box.first_query[1] + middle)
            c, c_entry = _place_lane(job, box, reach, lane, 2, box.first_query[2] + inner)
            tile.queries[lane], tile.heads[lane] = a + b + c, work.problem.kv_head * group + member
            reach.entries[lane] = member * whole_vectors(map_of(job).entries) - a_entry - b_entry - c_entry
            member += 1
            if member == group:
                inner, member = inner + 1, 0
                if inner == box.queries[2]:
                    middle, inner = middle + 1, 0
                    if middle == box.queries[1]:
                        outer, middle = outer + 1, 0
        for lane in range(tile.count, tile.width):
            reach.widths[lane] = 0
        reach.first = (reach.firsts[0] - box.first_key[0]) * section
        reach.end = (reach.firsts[tile.count - 1] + reach.widths[tile.count - 1] - box.first_key[0]) * section
        read_head_options(job, work, tile)


@inline
def _table_floats(job: AttentionJob) -> int:
    return job.group * whole_vectors(map_of(job).entries) + PANEL


@inline
def _shared_bytes(job: AttentionJob) -> int:
    return (_BOX_BYTES + job.chunk_tiles * _REACH_BYTES + 3 * 4 * _table_floats(job) + CACHE_LINE - 1) & -CACHE_LINE


@helper
def _read_tables(job: AttentionJob, work: Workspace, target: Floats, tables: Operand) -> None:
    entries = map_of(job).entries
    for member in range(job.group if tables.given else 0):
        address = sample_address(job, work, tables) + (work.problem.kv_head * job.group + member) * tables.head_stride
        read_row(target + member * whole_vectors(entries), tables, address, entries, 1.0)


@helper
def _start_item(job: AttentionJob, work: Workspace, item: int) -> None:
    select_problem(job, work, item // map_of(job).parts)
    box = box_of(work)
    box.part, box.spare_entry = item % map_of(job).parts, _table_floats(job) - PANEL
    box.gradient_row = box.part // map_of(job).shares % map_of(job).copies * job.k_length
    box.rpb = Floats(work.extension + _BOX_BYTES + job.chunk_tiles * _REACH_BYTES)
    box.scratch = work.extension + _shared_bytes(job)
    inner = axis_at(job, map_of(job).axis_count - 1)
    box.next_box = inner.box * inner.dilation * inner.token_step
    box.d_rpb, box.t_rpb = box.rpb + _table_floats(job), box.rpb + 2 * _table_floats(job)
    fill(box.rpb, 3 * _table_floats(job), 0.0)
    _read_tables(job, work, box.rpb, map_of(job).rpb)
    _read_tables(job, work, box.t_rpb, map_of(job).t_rpb)


@helper
def _select_lattice(job: AttentionJob, box: Box, lattice: int) -> None:
    for index in range(2, -1, -1):
        axis = axis_at(job, index)
        box.lattice[index], lattice = lattice % axis.dilation, lattice // axis.dilation
        box.places[index] = (axis.length - box.lattice[index] + axis.dilation - 1) // axis.dilation


def kernel_over_boxes(
    run_box: Callable[[AnyJob, Workspace], None], scratch_bytes: Callable[[AttentionJob], int] = no_extension
) -> Callable[[Queue, AnyJob, Arena], None]:
    """The kernel that calls `run_box` for each box of each item, with its tiles dealt."""

    @inline
    def extension_bytes(job: AttentionJob) -> int:
        return _shared_bytes(job) + scratch_bytes(job)

    @helper
    @typed_like(run_box)
    def run_item(job: AnyJob, work: Workspace, item: int) -> None:
        _start_item(job, work, item)
        box, outer, middle, inner = box_of(work), axis_at(job, 0), axis_at(job, 1), axis_at(job, 2)
        shares, boxes, count = map_of(job).shares, map_of(job).shared_boxes, 0
        start = (box.part // shares * map_of(job).phases + map_of(job).phase) * map_of(job).band
        for lattice in range(outer.dilation * middle.dilation * inner.dilation):
            _select_lattice(job, box, lattice)
            end = smaller(start + map_of(job).band, box.places[0])
            for a in range(start, end, outer.box):
                _select_range(job, box, 0, a, end)
                box.follows = False
                for b in range(0, box.places[1], middle.box):
                    _select_range(job, box, 1, b, box.places[1])
                    for c in range(0, box.places[2], inner.box):
                        if (count * shares // boxes if boxes else lattice) % shares == box.part % shares:
                            _select_range(job, box, 2, c, box.places[2])
                            _deal_tiles(job, work)
                            run_box(job, work)
                            box.follows = True
                        count += 1

    return kernel_over(run_item, extension_bytes)
