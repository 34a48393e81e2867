"""The call on which a new variant of linear attention is checked."""

from heedful._gpu import samples
from heedful._ops.linear.spec import SIGNATURE, LinearCall
from heedful._ops.linear.triton.pieces import LEAST_PIECE


def sample_like(call: LinearCall, has_pieces: bool) -> LinearCall:
    """Its sums of weights are well above zero, so that rounding stays small."""
    length = 2 * LEAST_PIECE + 44 if has_pieces else LEAST_PIECE - 28
    lengths = {"queries": 1 if call.q.shape[-2] == 1 else length, "keys": 1 if call.k.shape[-2] == 1 else length}
    sample = samples.resized(SIGNATURE, call, samples.head_counts(call.q.shape[-3], call.k.shape[-3]) | lengths)
    q, k = sample.q / 2, sample.k / 2
    if call.feature_map == "identity":
        q, k = q.square(), k.square()
    return sample._replace(
        q=q,
        k=k,
        log_decay=None if call.log_decay is None else sample.log_decay.abs() / -20,
        feature_sums=None if call.feature_sums is None else sample.feature_sums.abs() + 1,
    )
