"""The models in a pipeline of Transformers or diffusers."""

import sys
from typing import Any

from torch import nn

from heedful._core.checks import type_name


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def whole_model(given: Any) -> nn.Module:
    """One module that holds them all."""
    if _is_a(given, "transformers.pipelines.base", "Pipeline"):
        return given.model
    if _is_a(given, "diffusers.pipelines.pipeline_utils", "DiffusionPipeline"):
        holder = nn.Module()
        for name, part in given.components.items():
            if isinstance(part, nn.Module):
                holder.add_module(name, part)
        return holder
    if not isinstance(given, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, or a pipeline of Transformers or diffusers, got {type_name(given)}"
        )
    return given
