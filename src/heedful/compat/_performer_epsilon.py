"""`feature_epsilon`, which says whose function a Performer computes: performer-pytorch's (1e-4) or heedful's (0).

The same weights give other results under each, so a `state_dict` records it, and one that does not is never guessed at.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from heedful._core.checks import check_real

KEY = "saved_feature_epsilon"  # a tensor, which every file format keeps, and no buffer, which `half()` would round
_ROUNDING = 0.01  # of a state_dict that was cast to bfloat16


class HasEpsilon(nn.Module):
    """A module that holds Performer attention, at any depth."""

    def _holders(self, prefix: str = "") -> Iterator[tuple[str, "HoldsEpsilon"]]:
        for path, module in self.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
            if isinstance(module, HoldsEpsilon):
                yield f"{path}." if path else "", module

    @property
    def feature_epsilon(self) -> float | None:
        """Setting it tells all the layers within. With None, they compute as with 0 until a checkpoint says more."""
        return next((holder._epsilon for _, holder in self._holders()), None)

    @feature_epsilon.setter
    def feature_epsilon(self, value: float | None) -> None:
        if value is not None and not 0 <= check_real("feature_epsilon", value) < math.inf:
            raise ValueError(f"feature_epsilon must be 1e-4 as in performer-pytorch, 0, or a like number, got {value}")
        for _, holder in self._holders():
            holder._epsilon, holder._was_told = float(value or 0), value is not None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any, **keywords: Any) -> None:
        for path, holder in self._holders(prefix):  # a module loads before its children, so nothing has changed yet
            holder.check_checkpoint(state_dict, path)
        super()._load_from_state_dict(state_dict, prefix, *others, **keywords)


class HoldsEpsilon(HasEpsilon):
    """The innermost layer, where the value is kept."""

    _epsilon = 0.0  # these two also serve pickles that lack them
    _was_told = False

    def check_continues(self, has_state: bool) -> None:
        if has_state and self._epsilon:
            raise ValueError(
                f"with feature_epsilon={self._epsilon:g}, later tokens change earlier outputs, so no state can "
                "continue a sequence; pass the whole sequence, or train with feature_epsilon=0"
            )

    def check_checkpoint(self, state_dict: Mapping[str, Any], path: str) -> None:
        saved = state_dict.get(path + KEY)
        weights = f"{path}projection_matrix", f"{path.removesuffix('fast_attention.')}to_q.weight"
        if saved is None and not self._was_told and any(name in state_dict for name in weights):
            raise ValueError(
                "this state_dict does not say which feature_epsilon it was trained with, and the results depend on it. "
                "Build the model with feature_epsilon=1e-4 if performer-pytorch trained it, or with feature_epsilon=0 "
                "if heedful did; or set that attribute before loading"
            )
        if saved is not None and self._was_told and not math.isclose(float(saved), self._epsilon, rel_tol=_ROUNDING):
            raise ValueError(
                f"this state_dict was saved with feature_epsilon={float(saved):g}, but the model has "
                f"feature_epsilon={self._epsilon:g}. Leave that argument out; to change the function, set the "
                "attribute after loading"
            )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + KEY] = torch.tensor(self._epsilon, dtype=torch.float64, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any, **keywords: Any) -> None:
        self.check_checkpoint(state_dict, prefix)
        saved = state_dict.pop(prefix + KEY, None)  # from PyTorch's own copy, so that it is not called unexpected
        if saved is not None and not self._was_told:
            self._epsilon = float(saved)
        nn.Module._load_from_state_dict(self, state_dict, prefix, *others, **keywords)
