"""Redirecting PyTorch's own `flex_attention`, which cannot train on a CPU."""

import functools
from types import ModuleType
from typing import Any

from heedful._core.functions.recorder import UnsupportedFunction
from heedful._frameworks.imports import after_import


def _redirect(module: ModuleType) -> None:
    own = module.flex_attention

    @functools.wraps(own)
    def flex_attention(query: Any, *arguments: Any, **options: Any) -> Any:
        from heedful.compat import _flex  # PyTorch itself may still be importing when this is defined

        if query.is_cpu and not query.is_nested:
            try:
                return _flex.flex_attention(query, *arguments, **options)
            except UnsupportedFunction:
                pass
        return own(query, *arguments, **options)

    vars(module)["flex_attention"] = flex_attention


def redirect_flex_attention() -> None:
    """For tensors on the CPU, and functions that heedful can compile."""
    after_import("torch.nn.attention.flex_attention", _redirect)
