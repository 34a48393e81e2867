"""The compiled half of `programs.py`: taking a thread through a program's stages.

No thread waits for another to arrive, since a pool may give fewer threads than were asked for. It waits only for those
that are working on an item.
"""

from heedful._cpu.compiler.language import helper, inline
from heedful._cpu.runtime.jobs import QUEUE_WORDS, Callee, Header, Queue, word_of
from heedful._cpu.simd.arena import new_arena, release
from heedful._cpu.simd.memory import Longs, call, call_with_three
from heedful._cpu.simd.records import address_of_record
from heedful._cpu.simd.sharing import add_atomically, read_shared, take_item, wait_for_zero

_NEXT_ITEM, _INSIDE = word_of(Queue, "next_item"), word_of(Queue, "inside")
_address_of = address_of_record(Callee)


@inline
def call_kernel(callee: Callee, argument: int) -> None:
    header = Header(_address_of(callee) - 8 * callee[0])
    call(Longs(header.kernels)[callee[1]], argument)


@inline
def _link(image: int) -> None:
    words, header = Longs(image), Header(image)
    for link in range(header.links, header.links + 3 * header.link_count, 3):
        words[words[link]] = words[words[link + 1]] * words[link + 2]


@helper
def run_stages(image: int) -> None:
    header, arena = Header(image), new_arena()
    for stage in range(header.first_stage, header.end_stage):
        address = image + 8 * QUEUE_WORDS * (1 + stage)
        queue, counters = Queue(address), Longs(address)
        if read_shared(counters + _NEXT_ITEM) < queue.end_item:
            add_atomically(counters + _INSIDE, 1)
            if stage > 0:
                call_with_three(Longs(header.kernels)[queue.kernel], address, image + 8 * queue.job, arena)
            elif take_item(queue) >= 0:
                _link(image)
            add_atomically(counters + _INSIDE, -1)
        if stage + 1 < header.end_stage:
            wait_for_zero(counters + _INSIDE)
        if queue.out_of_memory:
            header.out_of_memory = True
            break
    release(arena)


def run_program(image: int) -> None:
    run_stages(image)
