"""Finding a problem's keys in a paged cache. Whatever the table holds, the rows lie inside the cache.

Pages come as (pages, page_size, kv_heads, dim). So the operand's last batch stride leads from page to page, its
`head_stride` from *place* to place within a page, and its `row_stride` from head to head.
"""

from heedful._cpu.compiler.language import helper, inline, shared
from heedful._cpu.runtime.jobs import Operand
from heedful._cpu.simd.dtypes import element_bytes, read_integer
from heedful._cpu.simd.lookahead import prefetch_rows
from heedful._cpu.simd.memory import Longs
from heedful._cpu.simd.records import batch_strides
from heedful._cpu.simd.vectors import larger, smaller
from heedful._ops.attention.cpu.job import AttentionJob
from heedful._ops.attention.cpu.workspace import Workspace, sample_address


@inline
def head_step(pages: Operand) -> int:
    return pages.row_stride


@inline
def place_step(pages: Operand) -> int:
    return pages.head_stride


@inline
def row_in_pages(pages: Operand, page: int, place: int) -> int:
    return page * batch_strides(pages)[0] + place * place_step(pages)


@helper
def head_address(job: AttentionJob, work: Workspace, pages: Operand) -> int:
    """Of the current head's first row in the first page. Only `vmap` gives samples caches of their own."""
    cache = sample_address(job, work, pages) - row_in_pages(pages, work.problem.sample % job.batch_shape[0], 0)
    return cache + work.problem.kv_head * head_step(pages)


@inline
def page_at(job: AttentionJob, work: Workspace, entry: int) -> int:
    page = read_integer(work.problem.table + entry * job.page_table.column_stride, job.page_table.dtype)
    return smaller(larger(page, 0), job.page_count - 1)


@shared
def locate_keys(job: AttentionJob, work: Workspace, start: int, end: int) -> None:
    """Give the block's slots the pages and places of the keys from `start` to `end`."""
    pages, places = work.block.slot_pages, work.block.slot_places
    entry, first_place, done = start // job.page_size, start % job.page_size, 0
    while done < end - start:
        page, count = page_at(job, work, entry), smaller(job.page_size - first_place, end - start - done)
        for index in range(count):
            pages[done + index], places[done + index] = page, first_place + index
        entry, first_place, done = entry + 1, 0, done + count


@helper
def list_rows(job: AttentionJob, work: Workspace, pages: Operand, start: int, end: int, addresses: Longs) -> None:
    first, entry, place, done = head_address(job, work, pages), start // job.page_size, start % job.page_size, 0
    while done < end - start:
        row, count = (
            first + row_in_pages(pages, page_at(job, work, entry), place),
            smaller(job.page_size - place, end - start - done),
        )
        for index in range(count):
            addresses[done + index] = row + index * place_step(pages)
        entry, place, done = entry + 1, 0, done + count


@shared
def prefetch_pages(job: AttentionJob, work: Workspace, pages: Operand, first: int, end: int, columns: int) -> None:
    """Ask for these keys' rows, the last page first, since the latest request is served soonest."""
    address, size = head_address(job, work, pages), columns * element_bytes(pages.dtype)
    while end > first:
        entry = (end - 1) // job.page_size
        start = larger(entry * job.page_size, first)
        row = address + row_in_pages(pages, page_at(job, work, entry), start - entry * job.page_size)
        prefetch_rows(work.ahead, row, end - start, place_step(pages), size)
        end = start
