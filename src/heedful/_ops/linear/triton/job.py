"""What the linear-attention kernels are told, and the records that they pass around."""

from typing import Any, NamedTuple

import triton.language as tl

from heedful._gpu.operands import Columns, Lanes, Tile
from heedful._ops.linear.spec import FEATURE_MAPS

OUTPUTS, QUERIES, KEYS = map(tl.constexpr, range(3))
FAVOR, RELU, ELU = (tl.constexpr(FEATURE_MAPS.index(name)) for name in ("favor", "relu", "elu"))
# The columns of `terms`. A query's log-features are normalised by an offset and a small remainder, whose sum would
# round the second away. Then d_out's factor, the gradient of the query's sum of weights, and d_lse.
OFFSET, REMAINDER, GAIN, EXTRA, D_LSE = map(tl.constexpr, range(5))


class StoredState(NamedTuple):
    """Operands with a row for each feature. All may be None, or only the feature_max."""

    sums: Any = None
    feature_sums: Any = None
    feature_max: Any = None


class LinearJob(NamedTuple):
    q: Any  # Operands, or None
    k: Any
    v: Any
    log_decay: Any
    key_mask: Any
    projection: Any

    heads: int
    q_length: int
    k_length: int
    projection_scale: float  # dim ** -0.25
    norm_scale: float  # dim ** -0.5
    log_features: float
    group: tl.constexpr
    dim: Columns
    value_dim: Columns
    features: Columns
    feature_map: tl.constexpr
    causal: tl.constexpr
    normalize: tl.constexpr
    chunk: tl.constexpr
    precision: tl.constexpr

    # What rounding the projection to half precision lost. That can change a sign, and with it the slope of relu.
    projection_rest: Any = None
    first_state: StoredState = StoredState()
    last_state: StoredState = StoredState()
    checkpoints: StoredState = StoredState()  # the state at each anchor, one below the other
    spacing: int | None = None  # of the anchors
    anchors: Any = None
    pieces: int | None = None  # see `pieces.py`
    piece_length: int | None = None
    piece_sums: StoredState = StoredState()  # of each piece's own sources
    piece_decays: Any = None
    starts: StoredState = StoredState()
    out: Any = None  # or d_v; with several parts of the features, a copy of each head for each
    partial_sums: Any = None
    partial_stats: Any = None
    lse: Any = None
    stats: Any = None  # the offset of each query's log-features, and its sum of weights
    d_out: Any = None
    terms: Any = None
    d_rows: Any = None  # d_q or d_k
    shares: Any = None  # each token's sum of weight x weight's gradient, over its pairs with other tokens
    sweep: tl.constexpr = OUTPUTS


class Problem(NamedTuple):
    sample: tl.tensor
    head: tl.tensor
    feature_part: tl.tensor
    value_part: tl.tensor
    features: Lanes


class State(NamedTuple):
    """The true sums are these times exp(scale). `feature_max` is the largest log-feature so far, decayed."""

    sums: tl.tensor  # (features, value_dim)
    feature_sums: tl.tensor
    scale: tl.tensor
    feature_max: tl.tensor


class Tokens(NamedTuple):
    """A chunk of queries or keys."""

    lanes: Lanes
    present: tl.tensor  # neither padding, nor a query that saw no key
    rows: Tile
    inputs: tl.tensor  # of the feature map; for FAVOR+, the log-features
    remainder: tl.tensor  # still to be added to those
    carried: tl.tensor  # v, or the gradient of the weighted sum of v
    extra: tl.tensor  # their last column: one, or the gradient of the sum of weights
