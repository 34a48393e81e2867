"""How far the candidate's outputs are from the baseline's."""

import dataclasses

import torch
from torch import Tensor

from heedful._tools.diagnose.profile.measurements import Difference
from heedful._tools.diagnose.profile.subject import Output, at_real_tokens

# Above what another order of additions does to a deep model, as a share of an output's largest value.
_TOLERANCES = {torch.bfloat16: 8e-2, torch.float16: 1e-2}
_FLOAT32_TOLERANCE = 1e-3


def _between(name: str, old: Tensor, new: Tensor) -> Difference:
    if old.shape != new.shape:
        return Difference(None, 0, f"{name} has the shape {tuple(new.shape)}, not {tuple(old.shape)}")
    if not old.is_floating_point():
        share = float((old != new.to(old.device)).sum()) / max(old.numel(), 1)
        return Difference(share, 0, f"{share:.1%} of {name} differs" if share else "they are identical")
    tolerance = max(_TOLERANCES.get(x.dtype, _FLOAT32_TOLERANCE) for x in (old, new))
    old, new = old.float(), new.to(old.device).float()
    finite = old.isfinite()
    if not torch.equal(finite, new.isfinite()):
        return Difference(None, tolerance, f"{name} is NaN or infinite in other places")
    change = float((old - new)[finite].abs().max()) if finite.any() else 0.0
    if change == 0:
        return Difference(0.0, tolerance, "they are identical")
    relative = change / max(float(old[finite].abs().max()), change * 1e-6)
    return Difference(relative, tolerance, f"{name} differs by up to {relative:.1e} of its largest value")


def _largest(old: dict[str, Tensor], new: dict[str, Tensor]) -> Difference:
    """That of the output which is furthest beyond its tolerance."""
    if not old and not new:
        return Difference(0.0, 0, "neither returns a tensor to compare")
    if len(old) != len(new):
        return Difference(None, 0, f"the candidate returns {len(new)} tensors, not {len(old)}")
    found = [_between(name, old[name], other) for name, other in zip(old, new.values(), strict=True)]
    return max(found, key=lambda each: (each.is_significant, each.relative is None, each.relative or 0))


def difference(old: dict[str, Output], new: dict[str, Output]) -> Difference:
    """Over every position. If that is significant, it also says how the real tokens alone differ."""
    whole = _largest(*({name: x.values for name, x in side.items()} for side in (old, new)))
    if not whole.is_significant:
        return whole
    real = _largest(*({name: at_real_tokens(*x) for name, x in side.items()} for side in (old, new)))
    if real.is_significant:
        return whole
    detail = f"{whole.detail}, but only at the padding; at real tokens, {real.detail}"
    return dataclasses.replace(whole, detail=detail, is_only_at_padding=True)
