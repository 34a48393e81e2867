"""Where values lie in a token's *frame*. One that is no longer read makes room for the next, to stay in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class Buffer:
    size: int  # in features
    is_slice: bool  # it holds only the slice that is being computed
    uses: list[int] = field(default_factory=list)  # when it is written and read
    kept: list[int] = field(default_factory=list)  # further times at which it must be there
    may_overwrite: list["Buffer"] = field(default_factory=list)  # each is read just where this is being written
    offset: int = 0


def lay_out(buffers: Sequence[Buffer], spare: int, alignment: int) -> int:
    """Give each its offset, with `spare` features after it, and return the frame's size."""
    sharers: dict[Buffer, list[Buffer]] = {}
    for buffer in sorted(buffers, key=lambda buffer: buffer.uses[0]):
        ended = (x for x in buffer.may_overwrite if x.uses[-1] == buffer.uses[0] and x.size >= buffer.size)
        sharers[buffer] = next(map(sharers.__getitem__, ended), [])
        sharers[buffer].append(buffer)
    placed: list[tuple[int, int, int, int]] = []  # the start and end, in the frame and in time
    for group in (group for buffer, group in sharers.items() if group[0] is buffer):
        times = [time for buffer in group for time in (*buffer.uses, *buffer.kept)]
        size, offset = group[0].size + spare + -(group[0].size + spare) % alignment, 0
        for start, end, first, last in sorted(placed):
            if first <= max(times) and min(times) <= last and start < offset + size:
                offset = max(offset, end)
        placed.append((offset, offset + size, min(times), max(times)))
        for buffer in group:
            buffer.offset = offset
    return max(end for _, end, _, _ in placed)
