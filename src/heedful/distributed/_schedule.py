"""The ring's rounds: which keys go where in each, and which queries they meet.

In step s, a rank gets keys from the rank s before it, straight from that owner, so that what it cannot see is never
sent. A step is a few rounds, each with a part of every span: the buffers stay small, and a zigzag's rounds stay level.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from heedful._ops.attention.spec import FARTHEST, AttentionCall
from heedful.distributed._exact import SlicedCall
from heedful.distributed._group import Ranks
from heedful.distributed._spans import Span, spans_of

LEAST_PART, _MOST_PARTS = 256, 4  # of a span


class Round(NamedTuple):
    source: int
    incoming: list[Span]
    target: int
    outgoing: list[Span]


def _reach(call: AttentionCall) -> tuple[int, int]:
    """Query i may see the keys from i + the first to i + the second."""
    offsets = [call.q_offset or 0] if call.offsets is None else call.offsets.flatten().tolist() or [0]
    lowest = -2 * FARTHEST if call.left is None else min(offsets) - call.left
    return lowest, 2 * FARTHEST if call.right is None else max(offsets) + call.right


def _count_parts(spans: Sequence[Sequence[Span]]) -> int:
    return min(max(max(span.length for own in spans for span in own) // LEAST_PART, 1), _MOST_PARTS)


class Schedule:
    def __init__(self, ranks: Ranks, sliced: SlicedCall, split: str) -> None:
        self._lowest, self._highest = _reach(sliced.call)
        queries, keys = spans_of(sliced.q_lengths, split), spans_of(sliced.k_lengths, split)
        query_parts, parts = _count_parts(queries), _count_parts(keys)
        self._queries = [span.part(index, query_parts) for span in queries[ranks.own] for index in range(query_parts)]

        def parcel(owner: int, reader: int, index: int) -> list[Span]:
            spans = (self._seen(span.part(index, parts), queries[reader]) for span in keys[owner])
            return [span for span in spans if span.length]

        self.rounds = []
        for step in range(ranks.size):
            source, target = (ranks.own - step) % ranks.size, (ranks.own + step) % ranks.size
            for index in range(parts):
                incoming, outgoing = parcel(source, ranks.own, index), parcel(ranks.own, target, index)
                self.rounds.append(Round(source, incoming, target, outgoing))

    def _seen(self, keys: Span, queries: Sequence[Span]) -> Span:
        parts = [keys.within(span.start + self._lowest, span.end + self._highest) for span in queries if span.length]
        parts = [part for part in parts if part.length]
        return keys.within(min((x.start for x in parts), default=0), max((x.end for x in parts), default=0))

    def readers(self, keys: Span) -> Iterator[Span]:
        """This rank's queries that may see some of these keys."""
        spans = (span.within(keys.start - self._highest, keys.end - self._lowest) for span in self._queries)
        return (span for span in spans if span.length)
