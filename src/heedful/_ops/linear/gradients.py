"""The last of linear attention's gradients, in array operations, from what the CPU's or the GPU's sweeps wrote."""

import math
from collections.abc import Sequence

from heedful._core.arrays import Array, Arrays
from heedful._core.operation import Wanted
from heedful._ops.linear.spec import STATE, LinearCall

_MOST_SPANS, _LEAST_SPACING = 64, 32


def anchor_spacing(length: int) -> int:
    """Between the tokens at which a kernel finds the decay's gradient directly. The error grows with it."""
    return _LEAST_SPACING * max(-(-length // (_MOST_SPANS * _LEAST_SPACING)), 1)


def anchor_count(length: int) -> int:
    """One before every `anchor_spacing`-th token, and one after the last token."""
    return -(-length // anchor_spacing(length)) + 1


def decay_gradient(arrays: Arrays, call: LinearCall, q_shares: Array, k_shares: Array, anchors: Array) -> Array:
    """A token's decay scales the weights from earlier keys to later queries, so its gradient is their shares' sum.

    From an anchor on, token by token, that gains the key's pairs and loses the query's. The shares leave out a
    token's pair with itself: no decay scales it, and under a harsh decay its rounding error would swamp the others.
    """
    xp, (*heads, length, _) = arrays.xp, q_shares.shape
    spans, spacing = anchors.shape[-2] - 1, anchor_spacing(length)
    spare = xp.zeros((*heads, -length % spacing, 1), dtype=q_shares.dtype, device=arrays.device_of(q_shares))

    def sums_since_anchor(x: Array) -> Array:
        x = xp.concat([x, spare], axis=-2).reshape((*heads, spans, spacing))
        return xp.cumulative_sum(x, axis=-1, include_initial=True)

    running = anchors[..., :-1, :] + sums_since_anchor(k_shares - q_shares)
    # Rounding makes the running sum miss the next anchor. Each token caused a part of that, by the size of its shares.
    drift, sizes = running[..., -1:] - anchors[..., 1:, :], sums_since_anchor(xp.abs(k_shares) + xp.abs(q_shares))
    gradient = running - drift * (sizes / xp.where(sizes[..., -1:] == 0, 1.0, sizes[..., -1:]))
    gradient = gradient[..., :-1].reshape((*heads, spans * spacing, 1))[..., :length, :]
    counts = call.log_decay != -math.inf
    return xp.where(counts if call.key_mask is None else counts & call.key_mask.mT, gradient, 0.0)


def state_gradients(arrays: Arrays, call: LinearCall, last: Sequence[Array], wanted: Wanted) -> dict[str, Array]:
    """For the given state's sums, from the reversed sweep's last state."""
    xp, (*sums, feature_max) = arrays.xp, last
    if call.feature_max is not None:
        factors = xp.exp(xp.clip(feature_max + call.feature_max, max=1.0))  # only rounding can make it positive
        sums = [part * factors for part in sums]
    return {name: part for name, part in zip(STATE, sums, strict=False) if name in wanted}
