"""The declaration of linear attention: the one form in which a call reaches a backend, and what comes back."""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

from heedful._core.arrays import Array
from heedful._core.checks import Shape
from heedful._core.operands import Input, Output, outside
from heedful._core.qkv import LONGEST_SEQUENCE, KeyMask, Keys, Lse, Out, Queries, Stats, Values, size_problems
from heedful._core.signature import Signature

FEATURE_MAPS = "favor", "relu", "elu", "identity"
RELU_FLOOR = 1e-3
NO_MAX = -3.4028234663852886e38  # an empty state's `feature_max`: the lowest float32, since -inf minus -inf is NaN
STATE = "values", "feature_sums", "feature_max"
_MATRIX, _ROW = ("heads", "value_dim", "features"), ("heads", 1, "features")
_DECAY = Input(("heads", "queries", 1), broadcasts=("batch", "heads", "queries"), differentiable=True)


class LinearCall(NamedTuple):
    """A checked call.

    The state holds sums over the keys so far, decayed to the last token: `values` of v phi(k), and `feature_sums` of
    phi(k). With "favor", each feature's sums are divided by exp(feature_max), its largest log-feature among those keys.
    """

    q: Queries
    k: Keys
    v: Values
    log_decay: Annotated[Array, _DECAY] = None
    values: Annotated[Array, Input(_MATRIX, differentiable=True, needs=("feature_sums",))] = None
    feature_sums: Annotated[Array, Input(_ROW, differentiable=True, needs=("values",), schema_name="totals")] = None
    feature_max: Annotated[Array, Input(_ROW, schema_name="peaks")] = None
    key_mask: KeyMask = None
    projection: Annotated[Array, Input((1, "features", "dim"))] = None
    feature_map: str = "elu"
    causal: bool = False
    normalize: bool = True
    with_state: bool = False
    heads_last: bool = False

    @property
    def features(self) -> int:
        return self.q.shape[-1] if self.projection is None else self.projection.shape[-2]

    @property
    def state_shapes(self) -> tuple[Shape, Shape, Shape | None]:
        heads, features = tuple(self.q.shape[:-2]), self.features
        row = (*heads, 1, features)
        return (*heads, self.v.shape[-1], features), row, row if self.feature_map == "favor" else None


def _returns_state(call: LinearCall) -> bool:
    return call.with_state


def _returns_max(call: LinearCall) -> bool:
    return call.with_state and call.feature_map == "favor"


class LinearOutputs(NamedTuple):
    out: Out
    lse: Lse = None
    new_values: Annotated[Array, Output(_MATRIX, differentiable=True, exists=_returns_state)] = None
    new_feature_sums: Annotated[
        Array, Output(_ROW, differentiable=True, exists=_returns_state, schema_name="new_totals")
    ] = None
    new_feature_max: Annotated[Array, Output(_ROW, saved=True, exists=_returns_max, schema_name="new_peaks")] = None
    stats: Stats = None

    @property
    def state(self) -> tuple[Array, Array, Array]:
        return self.new_values, self.new_feature_sums, self.new_feature_max


def _problems(call: LinearCall) -> Iterator[str]:
    yield from size_problems(call, LONGEST_SEQUENCE)  # a callable feature map may widen q and k
    yield from outside("the number of features", call.features, 1, LONGEST_SEQUENCE)
    if call.feature_map not in FEATURE_MAPS:
        yield f"feature_map must be one of {', '.join(map(repr, FEATURE_MAPS))}, got {call.feature_map!r}"
    if call.projection is None and call.feature_map == "favor":
        yield "feature_map='favor' needs a projection, got None"
    if call.projection is not None and call.feature_map not in ("favor", "relu"):
        yield f"projection must be None with feature_map={call.feature_map!r}"
    if (call.feature_max is not None) != (call.values is not None and call.feature_map == "favor"):
        yield f"{SIGNATURE.schema_name('feature_max')} must be given with a state of feature_map='favor', and only then"
    if call.causal and call.q.shape[-2] != call.k.shape[-2]:
        yield f"causal=True needs q and k of one length, got {call.q.shape[-2]} and {call.k.shape[-2]}"
    if call.log_decay is not None and not call.causal:
        yield "log_decay needs causal=True"


SIGNATURE: Signature = Signature(LinearCall, LinearOutputs, lambda call: {"features": call.features}, _problems)
