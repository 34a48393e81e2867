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
    spacing: int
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


class TokensJob(Job):
    """For a kernel that works in place on `x`, (batch, length, features). A padded token counts as zeros."""

    bounds: Operand  # (batch, 1, 1, 2): zero, and each sample's length
    key_mask: Operand  # (batch, 1, 1, length)
    x: Operand
    features: int
    parts: int  # items for each sample
    part_size: int


class ConvolveJob(TokensJob):
    """A part is some features."""

    first_channel: int  # of x's features, among those of the two below
    taps: Operand  # (channels, 1, width), contiguous
    past: Operand  # (batch, channels, width), contiguous: the last inputs, which it brings up to date
    width: int
    activation: int


class WriteGatesJob(TokensJob):
    """x becomes beta, and `decays` the log decay. A part is some tokens."""

    decays: Operand
    log_rates: Operand
    decay_bias: Operand


class OutputGateJob(TokensJob):
    """x = norm(x) * sigmoid(gates), head by head; with a norm, times the gates too. A part is some tokens."""

    gates: Operand
    head_dim: int
    norm: NormJob
