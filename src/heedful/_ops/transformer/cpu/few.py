"""`project` for a few tokens, as in generation. Each token is a row, and reading the weights is the cost."""

from heedful._cpu.compiler.language import for_each_product, helper, inline
from heedful._cpu.products.choice import GROUP, ROTATED
from heedful._cpu.products.matvec import PIECE_ROWS, Extent, Stored, add_dots, add_weighted_rows
from heedful._cpu.products.packing import pack_quads_along, pair_along
from heedful._cpu.products.product import elements_per_word
from heedful._cpu.products.views import Rows
from heedful._cpu.runtime.jobs import Operand, Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena, take_floats
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.records import Record, record
from heedful._cpu.simd.rows import fill, read_row
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import fma, lane_sum, larger, load, smaller, splat, square_root, store, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.transformer.cpu.job import NormJob, ProjectJob, WeightsJob
from heedful._ops.transformer.cpu.pointwise import activation
from heedful._ops.transformer.cpu.tokens import Target, linear_at, read_entries, row_address, target_of, write_token
from heedful._ops.transformer.spec import IDENTITY, LAYER_NORM, NO_NORM


@record
class FewTokens(Record):
    """x, `branch` and `packed` have `stride` floats for each token; `hidden` and `gate` have `slice_stride`."""

    stride: int
    slice_stride: int
    x: Floats
    branch: Floats
    packed: Floats  # x in the product's words
    hidden: Floats
    gate: Floats
    factors: Floats  # a norm's weights, a gain, or int8 scales
    terms: Floats  # a bias
    cos: Floats  # one token's
    sin: Floats
    spare: Floats


@inline
def _lay_out(job: ProjectJob, work: FewTokens, arena: Arena) -> None:
    work.stride, work.slice_stride = job.dim + ROTATED + LANES, whole_vectors(job.slice_rows)
    inputs, outputs = job.tokens * work.stride, job.tokens * work.slice_stride
    work.x, work.branch = take_floats(arena, inputs), take_floats(arena, inputs if job.branch.given else 0)
    work.packed = take_floats(arena, inputs) if elements_per_word() > 1 else work.x
    work.hidden, work.gate = take_floats(arena, outputs), take_floats(arena, outputs if job.gate.rows else 0)
    longest = larger(work.stride, work.slice_stride)
    work.factors, work.terms = take_floats(arena, longest), take_floats(arena, longest)
    work.cos, work.sin = take_floats(arena, job.rotary_dim), take_floats(arena, job.rotary_dim)
    work.spare = take_floats(arena, larger(GROUP, (job.dim // GROUP + 1) * job.tokens * PIECE_ROWS))


@helper
def _read(job: ProjectJob, work: FewTokens, target: Floats, operand: Operand) -> None:
    for token in range(job.tokens):
        read_row(target + token * work.stride, operand, row_address(job, operand, token), job.dim, 1.0)


@inline
def _normalize_run(norm: NormJob, work: FewTokens, x: Floats, count: int) -> None:
    share, mean, squares = splat(1.0) / splat(count), splat(0.0), splat(0.0)
    if norm.kind == LAYER_NORM:
        for index in range(0, count, LANES):
            mean = mean + load(x, index)
        mean = splat(lane_sum(mean)) * share
    for index in range(0, count, LANES):
        centred = load(x, index) - mean
        squares = fma(centred, centred, squares)
    inverse = splat(1.0) / square_root(fma(splat(lane_sum(squares)), share, splat(norm.epsilon)))
    for index in range(0, count, LANES):
        weights = load(work.factors, index) + splat(norm.weight_offset)
        store(x, index, fma((load(x, index) - mean) * inverse, weights, load(work.terms, index)))


@helper
def _normalize(job: ProjectJob, work: FewTokens, norm: NormJob, x: Rows, count: int, span: int) -> None:
    """In place, each run of `span` features apart."""
    if norm.kind != NO_NORM:
        read_entries(work.factors, norm.weight, 0, span, 1.0)
        read_entries(work.terms, norm.bias, 0, span, 0.0)
        for token in range(job.tokens):
            for first in range(0, count, span):
                _normalize_run(norm, work, x.start + (token * x.stride + first), span)


@helper
def _join_branch(job: ProjectJob, work: FewTokens) -> None:
    _read(job, work, work.branch, job.branch)
    _normalize(job, work, job.join.of_branch, Rows(work.branch, work.stride), job.dim, job.dim)
    read_entries(work.factors, job.join.gain, 0, job.dim, 1.0)
    for token in range(job.tokens):
        x, change = work.x + token * work.stride, work.branch + token * work.stride
        for index in range(0, job.dim, LANES):
            store(x, index, fma(load(change, index), load(work.factors, index), load(x, index)))
    _normalize(job, work, job.join.after, Rows(work.x, work.stride), job.dim, job.dim)


def _as_it_is(target: Floats, source: Floats, count: int, spare: Floats) -> int:
    """Put one token in the product's words, and tell how many they are."""
    return count


def _in_pairs(target: Floats, source: Floats, count: int, spare: Floats) -> int:
    for index in range(0, count, 2 * LANES):
        store(target, index // 2, pair_along(load(source, index), load(source, index + LANES)))
    return count // 2


def _in_quads(target: Floats, source: Floats, count: int, spare: Floats) -> int:
    padding = -count % ROTATED
    fill(source + count, padding, 0.0)
    pack_quads_along(target, source, count + padding, spare)
    return (count + padding) // 4


_pack = for_each_product(float32=_as_it_is, bfloat16=_in_pairs, int8=_in_quads)


@helper
def _prepare(job: ProjectJob, work: FewTokens, writes_joined: bool) -> int:
    """Make the products' input, and tell its length in words."""
    _read(job, work, work.x, job.x)
    if job.branch.given:
        _join_branch(job, work)
        for token in range(job.tokens if writes_joined else 0):
            write_token(job, Target(job.joined, 0, 0), token, 0, work.x + token * work.stride, job.dim)
    _normalize(job, work, job.norm, Rows(work.x, work.stride), job.dim, job.dim)
    words = 0
    for token in range(job.tokens if job.first.rows else 0):
        words = _pack(work.packed + token * work.stride, work.x + token * work.stride, job.dim, work.spare)
    return words


@helper
def _multiply(job: ProjectJob, work: FewTokens, target: Floats, weights: WeightsJob, row: int, extent: Extent) -> None:
    weight, row, out = weights.weight, weights.first_row + row, Rows(target, work.slice_stride)
    for token in range(job.tokens):
        read_entries(target + token * out.stride, weights.bias, row, extent.rows, 0.0)
    if elements_per_word() < 4 and weights.is_transposed:
        columns = Stored(weight.address + row * weight.column_stride, weight.row_stride, weight.dtype)
        add_weighted_rows(out, columns, Rows(work.x, work.stride), Extent(extent.rows, job.tokens, job.dim))
        return
    if elements_per_word() == 4:
        read_entries(work.factors, weights.scales, row, extent.rows, 1.0)
    rows = Stored(weight.address + row * weight.row_stride, weight.row_stride, weight.dtype)
    add_dots(out, rows, work.factors, Rows(work.packed, work.stride), extent, work.spare)


@helper
def _activate(job: ProjectJob, work: FewTokens, count: int) -> None:
    for token in range(job.tokens):
        for index in range(token * work.slice_stride, token * work.slice_stride + count, LANES):
            value = activation(job.activation, load(work.hidden, index))
            store(work.hidden, index, value * load(work.gate, index) if job.gate.rows else value)


@helper
def _rotate_heads(job: ProjectJob, work: FewTokens, count: int) -> None:
    half, cos, sin = job.rotary_dim // 2, work.cos, work.sin
    for token in range(job.tokens):
        read_row(cos, job.cos, row_address(job, job.cos, token), job.rotary_dim, 1.0)
        read_row(sin, job.sin, row_address(job, job.sin, token), job.rotary_dim, 1.0)
        for first in range(0, count, job.head_dim):
            head = work.hidden + (token * work.slice_stride + first)
            for index in range(0, half, LANES):
                a, b = load(head, index), load(head, half + index)
                store(head, index, a * load(cos, index) - b * load(sin, index))
                store(head, half + index, fma(b, load(cos, half + index), a * load(sin, half + index)))


@helper
def _write_rows(job: ProjectJob, work: FewTokens, index: int, first: int, end: int, words: int) -> None:
    """Those of the rows from `first` to `end` that the linear layer with this index has."""
    weights = linear_at(job, index)
    end, hidden = smaller(end, weights.rows), Rows(work.hidden, work.slice_stride)
    for row in range(larger(first, 0), end, job.slice_rows):
        count = smaller(end - row, job.slice_rows)
        _multiply(job, work, work.hidden, weights, row * weights.spacing, Extent(count, job.tokens, words))
        if job.gate.rows:
            _multiply(job, work, work.gate, job.gate, row, Extent(count, job.tokens, words))
        if job.activation != IDENTITY:
            _activate(job, work, count)
        if index < 2:
            _normalize(job, work, job.k_norm if index else job.q_norm, hidden, count, job.head_dim)
            if job.cos.given:
                _rotate_heads(job, work, count)
        for token in range(job.tokens):
            write_token(job, target_of(job, weights), token, row, work.hidden + token * hidden.stride, count)


@inline
def _run(queue: Queue, job: ProjectJob, work: FewTokens) -> None:
    item = take_item(queue)
    words = _prepare(job, work, item == 0) if item >= 0 else 0
    while item >= 0:
        first = item * job.part_rows  # among the rows of all three
        for index in range(3):
            _write_rows(job, work, index, first, first + job.part_rows, words)
            first -= linear_at(job, index).rows
        item = take_item(queue)


project_few = kernel_in_arena(_lay_out, _run)
