"""A chunk's readers: their features, their outputs and their gradients."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.products.matmul import matmul
from heedful._cpu.products.views import Matrix, Rows, Sizes, row_major, transposed
from heedful._cpu.simd.functions import INFINITY, LOWEST, exp, exp_of
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.rows import fill, transpose
from heedful._cpu.simd.vectors import (
    fma,
    load,
    maximum,
    minimum,
    select,
    smaller,
    splat,
    store,
    whole_vectors,
)
from heedful._cpu.target import LANES
from heedful._ops.linear.cpu.features import plain_feature, plain_slope
from heedful._ops.linear.cpu.job import CHUNK, FAVOR, OUTPUTS, LinearJob
from heedful._ops.linear.cpu.tokens import number_at, read_key, read_query, token_at, write_from, write_output
from heedful._ops.linear.cpu.workspace import Workspace, row_address

_BAND = 2 * LANES  # readers that skip the sources after their last together


@helper
def _into_panel(work: Workspace, c: Floats, a: Matrix, panel: Floats, rows: int, steps: int) -> None:
    """c[i, reader] = the sum over t of a[i, t] * panel[t, reader]."""
    matmul(Rows(c, CHUNK), Floats(0), a, Rows(panel, CHUNK), Sizes(rows, whole_vectors(work.count), steps), work.ahead)


@inline
def _reader_token(job: LinearJob, work: Workspace, lane: int) -> int:
    return token_at(work, work.start + lane, job.k_length)


@inline
def _unmapped(job: LinearJob, work: Workspace) -> Floats:
    """The panel that the feature map applies to."""
    return work.projected if job.projection.given else work.reader_panel


@helper
def _read_readers(job: LinearJob, work: Workspace) -> None:
    favor = job.feature_map == FAVOR
    for lane in range(work.count):
        row, values = work.reader_rows + lane * work.dim, work.rows + lane * work.width
        token, decay = _reader_token(job, work, lane), work.decays[lane]
        if work.reversed:
            present, offset, remainder = read_key(job, work, token, row, values)
        else:
            present, offset, remainder = read_query(job, work, token, row, values)
        work.offsets[lane], work.remainders[lane] = offset, 0.0 if job.sweep == OUTPUTS else remainder + decay
        if present:
            work.factors[lane] = 1.0 if favor or decay == 0 else exp_of(decay)
        else:
            fill(row, work.dim, 0.0)
            fill(values, work.width, 0.0)
            work.offsets[lane], work.factors[lane] = -INFINITY, 0.0
    transpose(work.reader_panel, CHUNK, work.reader_rows, work.dim, work.count, job.dim)
    if job.sweep != OUTPUTS:
        transpose(work.probes, CHUNK, work.rows, work.width, work.count, job.value_dim + 1)


@helper
def _offset_by_largest(job: LinearJob, work: Workspace) -> None:
    """Make each reader's largest feature 1. Its sum of weights is then at least 1."""
    projected, reference, last = work.projected, work.reference, job.features - 1
    for lane in range(0, work.count, LANES):
        even = odd = splat(LOWEST)  # two chains, to hide the latency of each
        for feature in range(0, last, 2):
            even = maximum(load(projected, feature * CHUNK + lane) + splat(reference[feature]), even)
            odd = maximum(load(projected, (feature + 1) * CHUNK + lane) + splat(reference[feature + 1]), odd)
        even = maximum(load(projected, last * CHUNK + lane) + splat(reference[last]), even)
        store(work.offsets, lane, splat(0.0) - maximum(even, odd))


@helper
def _exponentiate(job: LinearJob, work: Workspace) -> None:
    projected, readers, offsets, count = work.projected, work.readers, work.offsets, work.count
    for feature in range(job.features):
        reference, start = splat(work.reference[feature]), feature * CHUNK
        for lane in range(0, count, LANES):
            exponent = load(projected, start + lane) + load(offsets, lane) + reference + load(work.remainders, lane)
            store(readers, start + lane, exp(minimum(splat(1.0), exponent)))  # only rounding can make it positive


@helper
def stage_readers(job: LinearJob, work: Workspace) -> None:
    """Fill `work.readers` with the features of the chunk's readers."""
    _read_readers(job, work)
    if job.projection.given:
        projection = transposed(row_major(work.projection, work.stride))
        _into_panel(work, work.projected, projection, work.reader_panel, job.features, job.dim)
    if job.feature_map == FAVOR:
        if job.sweep == OUTPUTS:
            _offset_by_largest(job, work)
        _exponentiate(job, work)
    else:
        unmapped = _unmapped(job, work)
        for lane in range(0, work.count, LANES):
            for index in range(lane, job.features * CHUNK, CHUNK):
                store(work.readers, index, plain_feature(job.feature_map, load(unmapped, index)))


@helper
def _add_within_chunk(
    work: Workspace,
    sums: Floats,
    carried: Matrix,
    rows: int,
    matched: Matrix,
    panel: Floats,
    steps: int,
    without_own: bool,
) -> None:
    """sums[:, reader] += (matched[slot] . panel[:, reader]) * carried[slot], over the slots up to each reader.

    `without_own` leaves out each reader's own slot, and keeps that dot product in `work.own_pairs`.
    """
    pairs, places, ahead, seen = work.pairs, work.places, work.ahead, 0
    for first in range(0, work.count, _BAND):
        width, seen_by_all = whole_vectors(smaller(work.count - first, _BAND)), seen
        while seen < work.slots and places[seen] < first + _BAND:
            seen += 1
        matmul(Rows(pairs, CHUNK), Floats(0), matched, Rows(panel + first, CHUNK), Sizes(seen, width, steps), ahead)
        for slot in range(seen_by_all, seen):
            first_reader = places[slot] + 1 if without_own else places[slot]
            work.own_pairs[slot] = pairs[slot * CHUNK + places[slot] - first]
            for lane in range(0, width, LANES):
                is_later, index = load(work.lanes, first + lane) < splat(first_reader), slot * CHUNK + lane
                store(pairs, index, select(is_later, splat(0.0), load(pairs, index)))
        sizes = Sizes(rows, width, seen)
        matmul(Rows(sums + first, CHUNK), work.ones, transposed(carried), Rows(pairs, CHUNK), sizes, ahead)


@helper
def write_sums(job: LinearJob, work: Workspace) -> None:
    """Write each reader's weighted sum of the sources' values: a query's output, or a key's d_v."""
    sums, stride, width = work.results, work.stride, work.width
    rows = job.value_dim if work.reversed else job.value_dim + 1
    values, sources = row_major(work.values, width), row_major(work.sources, stride)
    _into_panel(work, sums, row_major(work.state, stride), work.readers, rows, job.features)
    _add_within_chunk(work, sums, values, rows, sources, work.readers, job.features, False)
    transpose(work.rows, width, sums, CHUNK, rows, work.count)
    for lane in range(work.count):
        token, row = _reader_token(job, work, lane), work.rows + lane * width
        if not work.reversed:
            write_output(
                job, work, token, work.reader_rows + lane * work.dim, row, work.offsets[lane], work.decays[lane]
            )
        else:
            if work.factors[lane] == 0:
                fill(row, width, 0.0)
            write_from(job.d_v, row_address(job, work, job.d_v, token), row, job.value_dim, work.factors[lane])


@helper
def _write_shares(job: LinearJob, work: Workspace) -> None:
    """Write each reader's sum of feature x gradient, while `work.d_readers` lacks its pair with itself."""
    for lane in range(0, work.count, LANES):
        share = splat(0.0)
        for index in range(lane, job.features * CHUNK, CHUNK):
            share = fma(load(work.d_readers, index), load(work.readers, index), share)
        store(work.shares, lane, share)
    shares = job.k_shares if work.reversed else job.q_shares
    for lane in range(work.count):
        factor = work.factors[lane]
        number_at(job, work, shares, _reader_token(job, work, lane))[0] = work.shares[lane] * factor if factor else 0.0


@helper
def _add_own_pairs(job: LinearJob, work: Workspace) -> None:
    """Add to `work.d_readers` what `_add_within_chunk` left out: a product with a diagonal, one vector at a time."""
    pairs, places, stride, end = work.pairs, work.places, work.stride, 0
    for lane in range(0, work.count, LANES):
        first = end
        while end < work.slots and places[end] < lane + LANES:
            is_own = load(work.lanes, lane) == splat(places[end])
            store(pairs, (end - first) * LANES, select(is_own, splat(work.own_pairs[end]), splat(0.0)))
            end += 1
        sums, sources = Rows(work.d_readers + lane, CHUNK), transposed(row_major(work.sources + first * stride, stride))
        matmul(sums, work.ones, sources, Rows(pairs, LANES), Sizes(job.features, LANES, end - first), work.ahead)


@helper
def _differentiate_features(job: LinearJob, work: Workspace) -> None:
    """Take `work.d_readers` back through the feature map, and sum feature x gradient into `work.shares`."""
    readers, gradients, unmapped = work.readers, work.d_readers, _unmapped(job, work)
    for lane in range(0, work.count, LANES):
        share = splat(0.0)
        for index in range(lane, job.features * CHUNK, CHUNK):
            feature, gradient = load(readers, index), load(gradients, index)
            slope = (
                feature if job.feature_map == FAVOR else plain_slope(job.feature_map, load(unmapped, index), feature)
            )
            store(gradients, index, gradient * slope)
            share = share + gradient * feature
        store(work.shares, lane, share)


@helper
def _subtract_norm_gradient(job: LinearJob, work: Workspace, lane: int, token: int, gradient: Floats) -> None:
    share = work.shares[lane]
    if job.normalize and not work.reversed:  # a query's own factor cancels in its output, whatever rounding says
        share = number_at(job, work, job.d_lse, token)[0] if job.d_lse.given else 0.0
    row, factor = work.reader_rows + lane * work.dim, splat(-share * job.norm_scale)
    for column in range(0, job.dim, LANES):
        store(gradient, column, fma(load(row, column), factor, load(gradient, column)))


@helper
def write_gradients(job: LinearJob, work: Workspace) -> None:
    """Write each reader's d_q or d_k."""
    gradients, stride, columns, with_shares = work.d_readers, work.stride, job.value_dim + 1, job.q_shares.given
    values, sources = row_major(work.values, work.width), row_major(work.sources, stride)
    _into_panel(work, gradients, transposed(row_major(work.state, stride)), work.probes, job.features, columns)
    _add_within_chunk(work, gradients, sources, job.features, values, work.probes, columns, with_shares)
    if with_shares:
        _write_shares(job, work)
        _add_own_pairs(job, work)
    _differentiate_features(job, work)
    if job.projection.given:
        _into_panel(work, work.results, row_major(work.projection, stride), gradients, job.dim, job.features)
        gradients = work.results
    transpose(work.rows, work.dim, gradients, CHUNK, job.dim, work.count)

    target = job.d_k if work.reversed else job.d_q
    for lane in range(work.count):
        token, row, factor = _reader_token(job, work, lane), work.rows + lane * work.dim, work.factors[lane]
        if factor == 0:
            fill(row, work.dim, 0.0)
        elif job.feature_map == FAVOR:
            _subtract_norm_gradient(job, work, lane, token, row)
        write_from(target, row_address(job, work, target, token), row, job.dim, factor)
