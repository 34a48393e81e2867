"""Imported only while torch.compile traces a torch.func transform, because `allow_in_graph` takes seconds to load."""

from typing import Any

import torch

from heedful._frameworks.torch.registry import OPERATORS


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def apply_function(backend: str, name: str, *arguments: Any) -> Any:
    """Dynamo's own tracing of a Function cannot be transformed, so hide this one from it."""
    return OPERATORS[backend][name].transformed(*arguments)
