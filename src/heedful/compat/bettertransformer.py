"""Optimum's `BetterTransformer`, which it has removed."""

import copy
from typing import Any

from heedful._models import Model, accelerate, restore

__all__ = ["BetterTransformer"]


class BetterTransformer:
    @staticmethod
    def transform(
        model: Model, keep_original_model: bool = False, max_memory: Any = None, offload_dir: Any = None
    ) -> Model:
        """`heedful.accelerate`, on a copy if asked. Like the original, it skips padding.

        No weight moves, so the last two arguments have no effect.
        """
        return accelerate(copy.deepcopy(model) if keep_original_model else model, padding="skip")

    @staticmethod
    def reverse(bt_model: Model) -> Model:
        """`heedful.restore`. A model need not be reversed to be saved or trained."""
        return restore(bt_model)
