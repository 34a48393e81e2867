"""The last of linear attention's gradients, in array operations, from what the CPU's or the GPU's sweeps wrote."""

import math
from collections.abc import Sequence

from heedful._spec.arrays import Array, Arrays
from heedful._spec.linear import LinearCall

_MOST_ANCHORS, _LEAST_SPACING = 64, 32


def anchor_spacing(length: int) -> int:
    """Between the tokens at which a kernel finds the decay's gradient directly. The error grows with it."""
    return _LEAST_SPACING * max(-(-length // (_MOST_ANCHORS * _LEAST_SPACING)), 1)


def decay_gradient(arrays: Arrays, call: LinearCall, q_shares: Array, k_shares: Array, anchors: Array) -> Array:
    """A token's decay scales the weights from earlier keys to later queries, so its gradient is their shares' sum.

    From an anchor on, token by token, that gains the key's pairs and loses the query's.
    """
    xp, (*heads, length, _) = arrays.xp, q_shares.shape
    spacing = anchor_spacing(length)
    spare = xp.zeros((*heads, -length % spacing, 1), dtype=q_shares.dtype, device=arrays.device_of(q_shares))
    change = xp.concat([k_shares - q_shares, spare], axis=-2).reshape((*anchors.shape[:-1], spacing))
    gradient = anchors + xp.cumulative_sum(change, axis=-1, include_initial=True)[..., :-1]
    gradient = gradient.reshape((*heads, anchors.shape[-2] * spacing, 1))[..., :length, :]
    counts = call.log_decay != -math.inf
    return xp.where(counts if call.key_mask is None else counts & call.key_mask.mT, gradient, 0.0)


def state_gradients(arrays: Arrays, call: LinearCall, last: Sequence[Array], wanted: Sequence[bool]) -> list[Array]:
    """For the given state's values and totals, from the reversed sweep's last state."""
    xp, (*parts, peaks) = arrays.xp, last
    if call.peaks is not None:
        factors = xp.exp(xp.clip(peaks + call.peaks, max=1.0))  # only rounding can make it positive
        parts = [part * factors for part in parts]
    return [part if needed else None for part, needed in zip(parts, wanted, strict=True)]
