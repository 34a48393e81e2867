"""What the kernel for a window's products is told."""

from typing import NamedTuple

from heedful._cpu.runtime.jobs import Job, Numbers, Operand

QUERIES, KEYS, PAIRS = range(3)


class Axis(NamedTuple):
    length: int
    kernel: int
    dilation: int
    token_step: int  # between neighbors in the map
    slot_step: int  # and in a window
    table: int  # where in `tables` its positions start


class Position(NamedTuple):
    """Along one axis."""

    first_partner: int
    partners: int
    window_start: int  # its first key, counted in dilations


class WindowsJob(Job):
    """Each side is float32, (batch, heads, tokens, columns), and dense along its columns. Rows are whole vectors."""

    queries: Operand
    keys: Operand
    pairs: Operand
    wanted: int
    heads: int
    tokens: int
    dim: int
    window: int
    most_partners: int
    axes: Numbers  # three Axis records
    tables: Numbers  # a Position for each of theirs
    parts: int  # items for each head
