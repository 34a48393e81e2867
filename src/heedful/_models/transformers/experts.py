"""The modules that hold a mixture's experts, and call Transformers' experts interface."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._frameworks.transformers import EXPERTS_NAMES, experts_functions, experts_gate, experts_norm
from heedful._models.recording import experts as recorded
from heedful._models.recording.lengths import THREAD, Unrecordable, is_recording
from heedful._models.recording.watch import followed
from heedful._models.transformers.stock import is_stock
from heedful._models.weights import products
from heedful._models.weights.copies import packed_for
from heedful._models.weights.kinds import weight_names
from heedful._models.weights.matrices import Packed
from heedful._ops import stand_in

_PARAMETERS = "hidden_states", "top_k_index", "top_k_weights"
Project = Callable[[str, Tensor], Tensor]  # by one expert's weight of this name, with its bias


def _is_as_documented(module: Any, forward: Any) -> bool:
    """It computes what the interface says. Its own loop may not call a gate that has been replaced."""
    functions = experts_functions(module, forward)
    return bool(functions) and all(map(is_stock, functions))


def _one_expert(module: Any, project: Project, x: Tensor) -> Any:
    up, down = weight_names(module)
    hidden = project(up, x)
    activation = experts_gate(module) if module.has_gate else module.act_fn
    return project(down, followed(activation, hidden) if is_recording() else activation(hidden))


def _bias(module: Any, name: str) -> Tensor | None:
    return getattr(module, f"{name}_bias") if module.has_bias else None


def _recorded(module: Any, forward: Any, x: Any, choices: Any, weights: Any) -> Any:
    reads = THREAD.recorder.watch.reads
    reads.add(forward.__code__, forward.__globals__)
    reads.names.update(EXPERTS_NAMES, weight_names(module), (f"{name}_bias" for name in weight_names(module)))
    if not _is_as_documented(module, forward) or getattr(module, "has_post_expert_norm", False):
        raise Unrecordable("has experts that have been changed, or that have a norm of their own")

    def project(name: str, x: Any) -> Any:
        return recorded.product(x, getattr(module, name), _bias(module, name), module.is_transposed)

    return recorded.mixture(x, choices, weights, lambda x: _one_expert(module, project, x))


def _on_packed(module: Any, packed: dict[str, Packed], x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Expert by expert, for a mixture that is not fused."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for number in (number for number in choices.unique().tolist() if 0 <= number < len(module.down_proj)):

        def project(name: str, x: Tensor, number: int = number) -> Tensor:
            bias = _bias(module, name)
            return products.by_packed(
                x, packed[name].of_expert(number), bias if bias is None else bias[number], x.dtype
            )

        tokens, slots = torch.where(choices == number)
        found = _one_expert(module, project, x[tokens])
        if getattr(module, "has_post_expert_norm", False):
            found = experts_norm(module)(found, choices[tokens, slots])
        out = out.index_add_(0, tokens, found.float() * weights[tokens, slots, None])
    return out.to(x.dtype)


def experts(base: Any) -> dict[str, Any]:
    @functools.wraps(base.forward)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *(kwargs[name] for name in _PARAMETERS[len(args) :] if name in kwargs)]
        is_usual = len(given) == len(args) + len(kwargs) == 3 and all(isinstance(x, Tensor) for x in given)
        if is_recording():
            return (
                _recorded(module, base.forward, *given) if is_usual else followed(base.forward, module, *args, **kwargs)
            )
        if is_usual and not (arrays.is_compiling() or stand_in.observer_refusal()) and all(map(is_cpu_memory, given)):
            packed: dict[str, Any] = {name: packed_for(module, name, *given) for name in weight_names(module)}
            fits = all(x.ndim == 2 for x in given) and given[0].dtype == module.down_proj.dtype
            if all(packed.values()) and fits and _is_as_documented(module, base.forward):
                return _on_packed(module, packed, *given)
        return base.forward(module, *args, **kwargs)

    return {"forward": forward}
