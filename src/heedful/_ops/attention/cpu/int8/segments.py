"""Finding a problem's keys in their segments."""

from typing import NamedTuple

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.memory import Floats
from heedful._cpu.simd.vectors import Vec, Words, bits_of, from_bits, smaller, splat_word
from heedful._ops.attention.cpu.int8.layout import ALIGNMENT, ANCHORS
from heedful._ops.attention.cpu.job import BLOCK_KEYS, AttentionJob
from heedful._ops.attention.cpu.pages import page_at
from heedful._ops.attention.cpu.workspace import Workspace, sample_address


class Coded(NamedTuple):
    """The block of a segment that holds some key."""

    anchors: Floats
    keys: Floats  # their scales, and then their words
    values: Floats
    size: int  # the keys that it has room for
    first_key: int  # of the problem's; before the first, if that lies inside the block


@inline
def aligned(count: int) -> int:
    return (count + ALIGNMENT - 1) & -ALIGNMENT


@inline
def key_words(job: AttentionJob) -> int:
    return (job.dim + 3) // 4


@inline
def position_of(job: AttentionJob, work: Workspace, key: int) -> int:
    """Counted through the segments. Each packed sequence starts one of its own."""
    problem = work.problem
    if job.is_cache:
        return problem.k_start + key
    return (
        key if job.sequences == 1 else (problem.k_start // job.segment_keys + problem.sequence) * job.segment_keys + key
    )


@inline
def _segment(job: AttentionJob, work: Workspace, operand: Operand, index: int) -> Floats:
    return Floats(
        sample_address(job, work, operand) + work.problem.kv_head * operand.head_stride + index * operand.row_stride
    )


@helper
def block_with(job: AttentionJob, work: Workspace, key: int) -> Coded:
    position = position_of(job, work, key)
    segment, place = position // job.segment_keys, position % job.segment_keys
    segment, first = page_at(job, work, segment) if job.page_table.given else segment, place - place % BLOCK_KEYS
    anchors = _segment(job, work, job.coded_keys, segment)
    keys = anchors + (ANCHORS * aligned(job.dim) + first * (1 + key_words(job)))
    values = _segment(job, work, job.coded_values, segment) + first * (1 + aligned(job.value_dim) // 4)
    return Coded(anchors, keys, values, smaller(job.segment_keys - first, BLOCK_KEYS), key - place + first)


@inline
def anchor_numbers(scales: Vec) -> Words:
    return bits_of(scales) & splat_word(3)


@inline
def without_anchors(scales: Vec) -> Vec:
    return from_bits(bits_of(scales) & splat_word(-16))
