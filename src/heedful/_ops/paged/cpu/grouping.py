"""The kernel that finds which sequences share their first pages. It has one item."""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.dtypes import read_integer
from heedful._cpu.simd.memory import Longs
from heedful._cpu.simd.records import record
from heedful._cpu.simd.vectors import larger, smaller
from heedful._ops.attention.cpu.workspace import (
    Workspace,
    kernel_over,
    sample_address,
    select_problem,
    sequence_address,
)
from heedful._ops.paged.cpu.job import LEAST_SHARED_KEYS, GroupingJob

record(GroupingJob)


@inline
def _earlier_pages(job: GroupingJob, work: Workspace) -> int:
    """The selected sequence's whole ones before its query, if it has just one."""
    return larger(work.problem.k_length - 1, 0) // job.page_size if work.problem.row_count == job.group else 0


@inline
def _common_pages(job: GroupingJob, first: int, second: int, most: int) -> int:
    stride, dtype, pages = job.page_table.column_stride, job.page_table.dtype, 0
    while pages < most and read_integer(first + pages * stride, dtype) == read_integer(second + pages * stride, dtype):
        pages += 1
    return pages


@helper
def _find_group(job: GroupingJob, work: Workspace, leader: int) -> tuple[int, int]:
    """Its members and their shared keys. It grows for as long as that saves more reading."""
    select_problem(job, work, leader * job.kv_heads)
    table, q_start, first_key = work.problem.table, work.problem.q_start, work.problem.first_key
    members, pages = 1, _earlier_pages(job, work)
    while leader + members < job.count and members < job.most_members:
        select_problem(job, work, (leader + members) * job.kv_heads)
        common = _common_pages(job, table, work.problem.table, smaller(pages, _earlier_pages(job, work)))
        follows = work.problem.q_start == q_start + members and work.problem.first_key == first_key
        if not (
            follows
            and common * job.page_size - first_key >= LEAST_SHARED_KEYS
            and members * common > (members - 1) * pages
        ):
            break
        members, pages = members + 1, common
    return members, pages * job.page_size if members > 1 else 0


@inline
def _set(job: GroupingJob, work: Workspace, operand: Operand, value: int) -> None:
    Longs(sequence_address(job, work, operand))[0] = value


@helper
def _find_groups(job: GroupingJob, work: Workspace, item: int) -> None:
    leader, problem = 0, work.problem
    while leader < job.count:
        members, keys = _find_group(job, work, leader)
        for member in range(members):
            select_problem(job, work, (leader + member) * job.kv_heads)
            end = problem.q_start + (members - member if members > 1 else problem.row_count // job.group)
            bounds = Longs(sample_address(job, work, job.group_bounds)) + problem.sequence
            bounds[0], bounds[1] = end if member else problem.q_start, end
            _set(job, work, job.shared_lengths, keys)
            _set(job, work, job.own_starts, larger(keys, problem.first_key))
        leader += members


find_groups = kernel_over(_find_groups)
