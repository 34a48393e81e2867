"""What a layer's kernels are told. The small jobs mirror the records of `spec.py`.

An operand with a row for each token is (batch, length, features), and `places` says which rows are tokens.
"""

from heedful._cpu.runtime.jobs import Job, Operand


class NormJob(Job):
    kind: int
    epsilon: float
    weight_offset: float
    weight: Operand
    bias: Operand


class WeightsJob(Job):
    rows: int
    first_row: int
    weight: Operand
    scales: Operand
    bias: Operand
    is_transposed: bool
    is_dense: bool
    target: Operand  # where `project` writes their results
    cache_rows: Operand  # if that is a cache: the first row that attention sees, the end, and the first new row


class JoinJob(Job):
    """How a branch joins the residual."""

    of_branch: NormJob
    gain: Operand
    after: NormJob


class BlocksJob(Job):
    tokens: int
    places: Operand  # (tokens, 2): each one's sample and position. Without it, operands are (tokens, features)
    blocks: int
    block_unit: int  # blocks are whole multiples of this many tokens
    panels: int  # in the largest block
    dim: int
    x: Operand
    norm: NormJob  # before the products, or in `finish`, before the MLP
    gate: WeightsJob
    activation: int


class ProjectJob(BlocksJob):
    """Up to three linear layers of one input. With a `branch`, that joins x first, and the sum goes to `joined`."""

    x_is_transposed: bool  # it is (features, tokens)
    branch: Operand
    join: JoinJob
    joined: Operand
    first: WeightsJob
    second: WeightsJob
    third: WeightsJob
    parts: int  # items for each block
    part_rows: int
    slice_rows: int  # that are finished at a time; whole heads, if these matter:
    head_dim: int
    q_norm: NormJob
    k_norm: NormJob
    rotary_dim: int  # how many of a head's features turn
    cos: Operand
    sin: Operand


class FinishJob(BlocksJob):
    inner: int  # heads x head size
    attended: Operand
    o: WeightsJob
    first_join: JoinJob
    up: WeightsJob
    down: WeightsJob
    second_join: JoinJob
    out: Operand  # it may be x
