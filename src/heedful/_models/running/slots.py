"""What a layer asks of a cache for one launch, and what it gets."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from heedful._models.running.masks import Seen
from heedful._models.running.paging import Paging
from heedful._models.running.prefixes import Prefixes


class Need(NamedTuple):
    seen: Seen
    skips_rows: bool = False  # some new rows will not be written
    wants_int8: bool = False
    prefixes: Prefixes | None = None


class Filled(NamedTuple):
    """A cache's rows. Layers with equal ones are told the same."""

    start: int = 0
    end: int = 0
    dtype: str = ""
    is_static: bool = False
    paging: Paging | None = None  # in place of the start and the end


class Slot(NamedTuple):
    """Keys and values, or a state, for one launch."""

    words: Iterable[int]  # their addresses and strides
    memory: Any  # keeps those addresses alive
    rows: Filled = Filled()
    advance: Callable[[int], Any] | None = None  # to be told how many tokens the launch has added
    owner: int = 0  # the id of the cache's layer


AWAITED: dict[int, Callable[[], None]] = {}  # by a slot's owner, the launch that is yet to fill it


def settle(owner: Any) -> None:
    if launch := AWAITED.get(id(owner)):
        launch()
