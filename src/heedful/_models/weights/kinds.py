"""The kinds of module whose weights can be packed."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from heedful._frameworks.torch import private
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._frameworks.transformers import calls_experts_interface
from heedful._models.patches import original_class

DTYPES = torch.float32, torch.bfloat16, torch.float16
_LINEARS = nn.Linear, NonDynamicallyQuantizableLinear, nn.MultiheadAttention


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer."""
    kind = original_class(module)
    return kind.__name__ == "Conv1D" and kind.__module__ == "transformers.pytorch_utils"


def is_experts(module: nn.Module) -> bool:
    """It holds all the experts of a mixture, in stacks of matrices."""
    return "is_concatenated" in vars(module) and calls_experts_interface(original_class(module))


def is_transposed(module: Any) -> bool:
    """Its matrices are (inputs, outputs)."""
    return is_conv1d(module) or (is_experts(module) and module.is_transposed)


def weight_names(module: Any) -> list[str]:
    if original_class(module) in _LINEARS or is_conv1d(module):
        return [name for name, x in private.own_parameters(module).items() if name.endswith("weight") and x is not None]
    if isinstance(module, nn.Embedding):
        return ["weight"] * (module.max_norm is None and "weight" in private.own_parameters(module))
    return ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"] if is_experts(module) else []


def share_read(module: Any) -> float:
    """Of its weights, by one token."""
    count = len(module.down_proj) if is_experts(module) else 1
    return getattr(module.config, "num_experts_per_tok", count) / count if is_experts(module) else 1


def is_packable(weight: Any) -> bool:
    return is_cpu_memory(weight) and weight.ndim in (2, 3) and weight.dtype in DTYPES and weight.numel() > 0
