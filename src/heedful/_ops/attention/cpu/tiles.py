"""Tiles of queries: which rows they hold, and moving those rows in and out of operands."""

from heedful._cpu.compiler.language import helper, inline, shared
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.lookahead import prefetch_operand
from heedful._cpu.simd.memory import Floats, Longs, address_of
from heedful._cpu.simd.rows import copy_plain_row, fill, is_plain, read_row, transpose, write_row
from heedful._cpu.simd.vectors import fma, larger, load, smaller, store, whole_vectors
from heedful._cpu.target import LANES, PANEL
from heedful._ops.attention.cpu.block_states import chunk_cells, live_keys
from heedful._ops.attention.cpu.calling import read_indices
from heedful._ops.attention.cpu.dropout import hash_queries
from heedful._ops.attention.cpu.job import BLOCK_KEYS, AttentionJob, BackwardJob
from heedful._ops.attention.cpu.workspace import Tile, Workspace, sample_address, tile_at


@inline
def row_offset(operand: Operand, tile: Tile, lane: int) -> int:
    return tile.heads[lane] * operand.head_stride + tile.queries[lane] * operand.row_stride


@inline
def rows_address(job: AttentionJob, work: Workspace, operand: Operand) -> int:
    """Where the current sequence starts in an operand that has a row for each query."""
    return sample_address(job, work, operand) + work.problem.q_start * operand.row_stride


@shared
def read_rows(
    job: AttentionJob,
    work: Workspace,
    tile: Tile,
    target: Floats,
    operand: Operand,
    first: int,
    count: int,
    factors: Floats,
) -> None:
    """Copy `count` columns of the tile's rows, each row times its factor and padded to whole vectors."""
    address, stride = rows_address(job, work, operand) + first * operand.column_stride, whole_vectors(count)
    if is_plain(operand, count):
        for lane in range(tile.count):
            copy_plain_row(target + lane * stride, address + row_offset(operand, tile, lane), count, factors[lane])
        return
    for lane in range(tile.count):
        read_row(target + lane * stride, operand, address + row_offset(operand, tile, lane), count, factors[lane])


@shared
def write_rows(
    job: AttentionJob,
    work: Workspace,
    tile: Tile,
    operand: Operand,
    first: int,
    count: int,
    source: Floats,
    factors: Floats,
    add: bool,
) -> None:
    """The reverse of `read_rows`."""
    address, stride = rows_address(job, work, operand) + first * operand.column_stride, whole_vectors(count)
    if is_plain(operand, count) and not add:
        for lane in range(tile.count):
            target = Floats(address + row_offset(operand, tile, lane))
            copy_plain_row(target, address_of(source + lane * stride), count, factors[lane])
        return
    for lane in range(tile.count):
        place = address + row_offset(operand, tile, lane)
        write_row(operand, place, source + lane * stride, count, factors[lane], add)


@shared
def read_lanes(job: AttentionJob, work: Workspace, tile: Tile, target: Floats, operand: Operand, column: int) -> None:
    """One float32 for each of the tile's rows."""
    address = rows_address(job, work, operand) + column * operand.column_stride
    for lane in range(tile.count):
        target[lane] = Floats(address + row_offset(operand, tile, lane))[0]


@shared
def write_lanes(job: AttentionJob, work: Workspace, tile: Tile, operand: Operand, column: int, source: Floats) -> None:
    address = rows_address(job, work, operand) + column * operand.column_stride
    for lane in range(tile.count):
        Floats(address + row_offset(operand, tile, lane))[0] = source[lane]


@shared
def read_head_options(job: AttentionJob, work: Workspace, tile: Tile) -> None:
    if job.scales.given:
        read_lanes(job, work, tile, tile.scales, job.scales, 0)
    else:
        fill(tile.scales, tile.width, job.scale)
    if job.alibi.given:
        address = sample_address(job, work, job.alibi) + work.problem.sequence * job.alibi.row_stride
        for lane in range(tile.count):
            tile.slopes[lane] = Floats(address + tile.heads[lane] * job.alibi.head_stride)[0]
    if job.seeds.given:
        address = sample_address(job, work, job.seeds) + work.problem.sequence * job.seeds.row_stride
        for lane in range(tile.count):
            tile.hashes[lane] = Longs(address + tile.heads[lane] * job.seeds.head_stride)[0]
        hash_queries(job, tile)
    if job.indices.given:
        read_indices(job, work, tile)


@shared
def select_chunk(job: AttentionJob, work: Workspace, chunk: int) -> None:
    """Find the chunk's rows, and the range of keys that any of them can see."""
    first = chunk * job.chunk_tiles * PANEL
    rows = larger(smaller(work.problem.row_count - first, job.chunk_tiles * PANEL), 0)
    work.chunk.first_row, work.chunk.rows = first, rows
    work.chunk.first_key = larger(first // job.group + work.problem.lowest, work.problem.first_key)
    work.chunk.end_key = (
        smaller((first + rows - 1) // job.group + work.problem.highest + 1, work.problem.k_length) if rows else 0
    )
    if job.blocks.given and work.chunk.first_key < work.chunk.end_key:
        cells = chunk_cells(job, work)
        work.chunk.first_key, work.chunk.end_key = live_keys(job, work, cells, work.chunk.first_key, work.chunk.end_key)


@helper
def fill_tile(job: AttentionJob, work: Workspace, tile: Tile, first_row: int, count: int) -> None:
    """Give the tile these rows of the problem."""
    group, first_head = job.group, work.problem.kv_head * job.group
    query, member = first_row // group, first_row % group
    tile.count, tile.width = count, whole_vectors(count)
    queries, heads = tile.queries, tile.heads
    for lane in range(count):
        queries[lane], heads[lane] = query, first_head + member
        member += 1
        if member == group:
            query, member = query + 1, 0
    read_head_options(job, work, tile)


@helper
def deal_tiles(job: AttentionJob, work: Workspace) -> None:
    """Deal the chunk's rows out evenly, by whole vectors: 257 rows would else end in a tile too narrow to be fast."""
    first_row, rows = work.chunk.first_row, work.chunk.rows
    work.chunk.tiles = (rows + PANEL - 1) // PANEL
    for index in range(work.chunk.tiles):
        tiles_left = work.chunk.tiles - index
        count = smaller(rows, whole_vectors((rows + tiles_left - 1) // tiles_left))
        fill_tile(job, work, tile_at(work, index), first_row, count)
        first_row, rows = first_row + count, rows - count


@helper
def prefetch_rows(
    job: AttentionJob, work: Workspace, operand: Operand, first_row: int, rows: int, first: int, count: int
) -> None:
    """Prefetch `count` columns of these rows of the problem."""
    query, queries = first_row // job.group, (rows + job.group - 1) // job.group
    address = rows_address(job, work, operand) + query * operand.row_stride + first * operand.column_stride
    for head in range(work.problem.kv_head * job.group, (work.problem.kv_head + 1) * job.group):
        prefetch_operand(work.ahead, operand, address + head * operand.head_stride, queries, count)


@inline
def prefetch_chunk(job: AttentionJob, work: Workspace, operand: Operand, count: int) -> None:
    prefetch_rows(job, work, operand, work.chunk.first_row, work.chunk.rows, 0, count)


@helper
def prefetch_pairs(job: AttentionJob, work: Workspace, operand: Operand, index: int, next_start: int) -> None:
    """Prefetch the piece of a bias that the tile after this one needs, in this block or in the next."""
    following = (index + 1) % work.chunk.tiles
    tile, start = tile_at(work, following), work.block.start if following else next_start
    prefetch_rows(job, work, operand, tile.queries[0] * job.group, tile.count, start, BLOCK_KEYS)


@helper
def lane_dots(job: BackwardJob, work: Workspace, tile: Tile, operand: Operand, count: int, panel: Floats) -> None:
    """Put the dot product of each of an operand's rows with the same lane of a panel in `work.lanes.dots`."""
    read_rows(job, work, tile, work.rows, operand, 0, count, work.ones)
    fill(work.lanes.dots, tile.width, 0.0)
    for first in range(0, count, BLOCK_KEYS):
        columns = smaller(count - first, BLOCK_KEYS)
        transpose(work.columns, PANEL, work.rows + first, whole_vectors(count), tile.count, columns)
        for lane in range(0, tile.width, LANES):
            total = load(work.lanes.dots, lane)
            for index in range(lane, columns * PANEL, PANEL):
                total = fma(load(work.columns, index), load(panel, first * PANEL + index), total)
            store(work.lanes.dots, lane, total)


@helper
def read_live_rows(job: BackwardJob, work: Workspace, tile: Tile, q_factors: Floats) -> None:
    """Fill the tile's rows of q and of d_out."""
    read_rows(job, work, tile, tile.q_rows, job.q, 0, job.dim, q_factors)
    read_rows(job, work, tile, tile.d_out_rows, job.d_out, 0, job.value_dim, work.ones)
    for lane in range(tile.count):
        if tile.row_sum[lane] == 0:  # it saw no key, so not even a NaN in it may reach one
            fill(tile.q_rows + lane * work.dim, work.dim, 0.0)
            fill(tile.d_out_rows + lane * work.value_dim, work.value_dim, 0.0)
