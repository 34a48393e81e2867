"""Putting the attention of a whole Transformers model on heedful."""

from typing import Any

from heedful._models.patches import Changes, changed_names
from heedful.hf._implementation import NAME, StandIn, code_of

_IMPLEMENTATION = "_attn_implementation_internal"  # the public name would also set it on every sub-config


def runs_on_heedful(model: Any) -> bool:
    return model.config._attn_implementation == NAME


def was_switched_away(model: Any) -> bool:
    return _IMPLEMENTATION in changed_names(model) and not runs_on_heedful(model)


def refusal(model: Any) -> str | None:
    """Why its attention cannot run on heedful at all, or None."""
    current = model.config._attn_implementation
    if current not in ("eager", "sdpa", NAME):
        return f"it was given attn_implementation={current!r}"
    # MPNet's own attention takes heedful's mask as a tensor, and its fast path takes it as padding.
    if not model._can_set_attn_implementation() and model.config.model_type != "mpnet":
        return "it does not use Transformers' attention interface"
    if current == "eager":
        for module in model.modules():
            code = code_of(type(module))
            if code.uses_interface and code.eager_name is None and getattr(module, "config", None) is model.config:
                return f"heedful cannot tell which function its {type(module).__name__} runs for eager attention"
    return None


def set_implementation(changes: Changes, model: Any, name: str) -> None:
    if type(model.config._attn_implementation) is not type(name) or not runs_on_heedful(model):
        changes.set(model, model.config, _IMPLEMENTATION, name)


def stand_in(changes: Changes, model: Any) -> None:
    if not runs_on_heedful(model):  # its parts may share its config
        set_implementation(changes, model, StandIn(model.config._attn_implementation))
