"""What a layer's kernels are told.

An operand with a row for each token is (batch, length, features), and `places` says which rows are tokens.
"""

from typing import Any

from heedful._cpu.runtime.jobs import NO_EXTENSION, Callee, Extension, Job, Jobs, Numbers, Operand
from heedful._ops.transformer.spec import FeatureMaps

READ, READ_TRANSPOSED, READ_ENTRIES, ROUTINE, PACK, PROJECT, PROJECT_ROW_BY_ROW, ADD_PRODUCT, WRITE = range(9)
GROUP_WORDS = 3  # its expert, its first pair, and how many it has
MEASURED_COLUMNS = 256
LINEARIZED_CHUNK = 32  # tokens
_ABSENT: Any = None


class CodebookJob(Job):
    """int4's tables. A program holds them once."""

    tables: Numbers


class StepJob(Job):
    """In a strand's pass, it is taken for each slice. Otherwise there is one unit: the whole row."""

    kind: int
    size: int  # features in a unit; for a routine, how many pointers it takes
    source: int = 0  # offsets in the frame, and how far they move for each unit before the slice
    source_shift: int = 0
    target: int = 0
    target_shift: int = 0
    operand: Operand = _ABSENT  # that is read or written
    head_dim: int = 0  # if that is a cache, (batch, heads, rows, head_dim)
    cache_rows: Operand = _ABSENT  # each token's row there, less its position
    routine: Callee = Callee()
    places: Numbers = Numbers()  # for each pointer: whether it is into the entries, its offset and its shift
    rows: int = 0  # from here on, as in `Weights`
    depth: int = 0
    weight: Operand = _ABSENT
    scales: Operand = _ABSENT
    bias: Operand = _ABSENT
    first_row: int = 0
    is_transposed: bool = False
    run_bytes: int = 0
    columns: Operand = _ABSENT
    codebook: Extension = NO_EXTENSION


class PassJob(Job):
    steps: Jobs
    step_count: int
    slice_units: int
    bounds: Numbers  # where each part's units start, and where the last one's end
    is_whole: bool  # it takes whole rows, once in each thread


class RowsJob(Job):
    """An item is a part of the work for a block of tokens."""

    tokens: int
    places: Operand  # (tokens, 2): each one's sample and position. Without it, operands are (tokens, features)
    groups: Operand = _ABSENT  # for experts: each block is a group of pairs, and `places` has those
    most_pairs: int = 0
    blocks: int
    block_unit: int  # blocks are whole multiples of this many tokens
    panels: int  # in the largest block
    parts: int
    passes: Jobs
    pass_count: int
    frame: int  # features for each token
    entries: int
    widest: int  # the most features in a value, and the most pointers of a routine


class RoutingJob(Job):
    """It sorts the pairs; or, with an `out`, an item adds up the results of some tokens.

    The arrays are scratch: dense, with `length` rows for each sample, and each row padded to whole vectors.
    """

    tokens: int
    places: Operand
    length: int
    experts: int
    slots: int
    choices: Operand
    pairs: Operand = _ABSENT  # (pairs, 2): each one's row and slot
    groups: Operand = _ABSENT
    group_count: int = 0
    most_pairs: int = 0
    weights: Operand = _ABSENT
    results: Operand = _ABSENT  # (rows, slots, width)
    width: int
    out: Operand = _ABSENT
    parts: int = 1


class CodingJob(Job):
    """For (matrices, rows, depth). Without `values`, packing measures the columns. Unpacking takes one matrix."""

    rows: int
    depth: int
    width: int  # the depth in whole runs
    parts: int  # of each matrix
    run_bytes: int
    floats: Operand
    values: Operand
    scales: Operand  # (matrices, rows)
    columns: Operand
    chosen: Operand  # the rows to unpack
    codes: Operand  # as `nearest_entries` gives them
    errors: Operand
    codebook: Extension = NO_EXTENSION


class ConvolveJob(Job):
    """It works in place on `x`, (batch, length, features). An item is a part of one sample's features."""

    tokens: int
    samples: int
    x: Operand
    features: int
    parts: int
    part_size: int
    taps: Operand  # (features, width), contiguous
    past: Operand  # (batch, features, width), contiguous
    width: int


class LinearizedJob(Job, operands=("q", "k", "v", "far_q", "far_k", "out", "key_mask", *FeatureMaps._fields)):
    kv_heads: int
    group: int
    dim: int
    value_dim: int
    features: int
    window: int
    scale: float
    bounds: Operand  # zero, and each sample's length
    key_bounds: Operand  # with a cache, the first and the end of the keys that the mask spans
    pieces: int  # of each sample
    piece_tokens: int
    past_rows: Operand  # before each item
    past_sums: Operand
    next_rows: Operand  # after each sample
    next_sums: Operand
    piece_rows: Operand = _ABSENT  # before each piece
    piece_sums: Operand = _ABSENT
