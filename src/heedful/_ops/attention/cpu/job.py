"""What the attention kernels are told.

A *problem* is one sequence's key/value head with all the query heads that use it. Its *rows* are the
(query, head) pairs, query first, so grouped heads share every read of the keys. PANEL rows make a *tile*,
and `chunk_tiles` tiles make a *chunk*, which shares one pass over the keys, a *block* at a time.
"""

from heedful._cpu.runtime.jobs import NO_EXTENSION, Callee, Extension, Job, Numbers, Operand
from heedful._ops.attention.spec import SIGNATURE

BLOCK_KEYS = 96  # a multiple of every LANES; its scores and a tile's queries fit in the first-level cache
DECODE_ROWS = 8  # the most for the decoding kernels. With more, the tiled kernel's lanes are full enough to win
PAIRS_STRIDE = BLOCK_KEYS + 16  # there, of a row's scores, which have a vector to spare
FAULTY = 0.5  # a mask routine's verdict on a pair with a fault. 0 hides, and 1 keeps


class AttentionJob(Job, operands=(*SIGNATURE.inputs, *SIGNATURE.outputs)):
    """What both passes share."""

    batch_shape: Numbers  # innermost first
    batch_axes: int
    sequences: int
    kv_heads: int
    group: int  # query heads for each key/value head
    q_length: int
    k_length: int
    dim: int
    value_dim: int
    align_ends: bool  # the offset is Lk - Lq, not `q_offset`
    q_offset: int
    left: int
    right: int
    scale: float
    softcap: float  # 0: none
    drop_below: int
    keep_scale: float
    first_query: int
    first_key: int
    chunk_tiles: int
    chunks: int = 1
    page_table: Operand  # if it is given, k and v are pages, and `k_length` is the most that a sample can have
    key_lengths: Operand
    page_size: int = 0
    page_count: int = 0
    key_starts: Operand  # for each sequence, how many of its first keys are hidden
    coded_keys: Operand  # in int8: (*batch, kv_heads, segments, bytes), as `int8/layout.py` says. Pages are segments
    coded_values: Operand
    segment_keys: int = 0
    is_cache: bool = False  # the segments outlast the call
    score_routine: Callee = Callee()
    last_score_float: int = 0  # of the function's tables
    last_score_integer: int = 0
    mask_routine: Callee = Callee()
    last_mask_float: int = 0
    last_mask_integer: int = 0
    cell_queries: int = 1  # the block mask's block shape
    cell_keys: int = 1
    faults: Operand  # (2,): for the score and the mask function, 0 or a visible pair at which it has a fault
    extension: Extension = NO_EXTENSION  # for an operation that walks the keys in its own way


class ForwardJob(AttentionJob):
    """With splits > 1, items share out a chunk's keys and leave partial results."""

    splits: int = 1
    partials: Operand  # (items, rows of a tile, padded value_dim + 2)
    arrivals: Operand  # per tile, how many of its splits have finished
    earlier_out: Operand  # the result for other keys, which this call's is merged with
    earlier_lse: Operand


class BackwardJob(AttentionJob, operands=SIGNATURE.gradients):
    """`backward.py` explains the schedule. `d_scales` and `d_sinks` get one term for each row."""

    problem_order: Numbers = Numbers()
    bias_group_size: int = 1
    parts: int = 1
    rotation: int = 0
    first_chunk: int = 0
    end_chunk: int = 0
    backward_routine: Callee = Callee()


class TangentJob(BackwardJob, operands=(*SIGNATURE.input_tangents, *SIGNATURE.output_tangents)):
    """For the outputs' tangents; or with `d_out`, for those of the gradients, which go where the gradients would."""

    tangent_routine: Callee = Callee()


class SummaryJob(Job, operands=("floats", "integers", "blocks")):
    """For making a block mask, whose blocks are `rows` x `columns` cells."""

    routine: Callee
    last_float: int
    last_integer: int
    heads: int
    q_length: int
    k_length: int
    cell_queries: int
    cell_keys: int
    rows: int
    columns: int
