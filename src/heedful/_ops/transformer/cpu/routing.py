"""The kernels on either side of a mixture's experts. A *pair* is a token with one of the experts that it has chosen."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Queue
from heedful._cpu.simd.arena import Arena, kernel_in_arena, take_bytes
from heedful._cpu.simd.memory import Floats, Ints, Longs
from heedful._cpu.simd.records import Record, record
from heedful._cpu.simd.sharing import take_item
from heedful._cpu.simd.vectors import bits_of, fma, load, smaller, splat, splat_word, store, store_words, whole_vectors
from heedful._cpu.target import LANES
from heedful._ops.transformer.cpu.job import GROUP_WORDS, RoutingJob

record(RoutingJob)
_ROUNDER = 1.5 * 2**23


@record
class Counts(Record):
    starts: Longs  # of each expert's pairs
    word: int


@inline
def _lay_out(job: RoutingJob, work: Counts, arena: Arena) -> None:
    work.starts, work.word = Longs(take_bytes(arena, 8 * (job.experts + 1))), take_bytes(arena, 4 * LANES)


@inline
def _row_of(job: RoutingJob, token: int) -> int:
    """In the scratch arrays."""
    place = job.places.address + token * job.places.row_stride
    return Longs(place)[0] * job.length + Longs(place + job.places.column_stride)[0]


@inline
def _expert(job: RoutingJob, work: Counts, row: int, slot: int) -> int:
    """-1 for a choice that names none."""
    choice = Floats(job.choices.address + row * 4 * whole_vectors(job.slots))[slot]
    if not 0 <= choice < job.experts:
        return -1
    store_words(Ints(work.word), 0, bits_of(splat(choice) + splat(_ROUNDER)) & splat_word(0x3FFFFF))
    return Ints(work.word)[0]


@helper
def _sort_pairs(job: RoutingJob, work: Counts) -> None:
    """By expert; and cut them into *groups*, each of one expert and at most `most_pairs`."""
    starts, pairs, groups = work.starts + 1, Longs(job.pairs.address), Longs(job.groups.address)
    for expert in range(-1, job.experts):
        starts[expert] = 0
    for token in range(job.tokens):
        for slot in range(job.slots):
            starts[_expert(job, work, _row_of(job, token), slot)] += 1
    first = word = 0
    for expert in range(job.experts):
        end, starts[expert] = first + starts[expert], first
        while first < end:
            groups[word], groups[word + 1], groups[word + 2] = expert, first, smaller(end - first, job.most_pairs)
            first, word = first + groups[word + 2], word + GROUP_WORDS
    for unused in range(word, GROUP_WORDS * job.group_count):
        groups[unused] = 0
    for token in range(job.tokens):
        row = _row_of(job, token)
        for slot in range(job.slots):
            chosen = _expert(job, work, row, slot)
            if chosen >= 0:
                pairs[2 * starts[chosen]], pairs[2 * starts[chosen] + 1] = row, slot
                starts[chosen] += 1


@helper
def _add_up(job: RoutingJob, work: Counts, row: int) -> None:
    """In the order of the token's choices. Rows are whole vectors."""
    out, width = Floats(job.out.address) + row * job.width, job.width
    for slot in range(job.slots):
        weight = splat(Floats(job.weights.address + row * 4 * whole_vectors(job.slots))[slot])
        given, is_chosen = (
            Floats(job.results.address) + (row * job.slots + slot) * width,
            _expert(job, work, row, slot) >= 0,
        )
        for index in range(0, width, LANES):
            term = load(given, index) if is_chosen else splat(0.0)
            store(out, index, fma(term, weight, load(out, index) if slot else splat(0.0)))


@inline
def _run(queue: Queue, job: RoutingJob, work: Counts) -> None:
    item = take_item(queue)
    while item >= 0:
        if job.out.given:
            for token in range(item * job.tokens // job.parts, (item + 1) * job.tokens // job.parts):
                _add_up(job, work, _row_of(job, token))
        else:
            _sort_pairs(job, work)
        item = take_item(queue)


route = kernel_in_arena(_lay_out, _run)
