"""Putting the attention of a whole Transformers model on heedful."""

from typing import Any

from heedful._frameworks.transformers import IMPLEMENTATION, implementation_of, uses_attention_interface
from heedful._models.patches import Changes, changed_names
from heedful.hf._implementation import NAME, StandIn, code_of, stood_in_for
from heedful.hf._takes import note_hooks_of_parent


def runs_on_heedful(model: Any) -> bool:
    return implementation_of(model.config) == NAME


def was_switched_away(model: Any) -> bool:
    return IMPLEMENTATION in changed_names(model) and not runs_on_heedful(model)


def refusal(model: Any) -> str | None:
    """Why its attention cannot run on heedful at all, or None."""
    current = implementation_of(model.config)
    if current not in ("eager", "sdpa", NAME):
        return f"it was given attn_implementation={current!r}"
    # MPNet's own attention takes heedful's mask as a tensor, and its fast path takes it as padding.
    if not uses_attention_interface(model) and model.config.model_type != "mpnet":
        return "it does not use Transformers' attention interface"
    if current == "eager":
        for module in model.modules():
            code = code_of(module)
            if code.uses_interface and code.eager_name is None and getattr(module, "config", None) is model.config:
                return f"heedful cannot tell which function its {type(module).__name__} runs for eager attention"
    return None


def set_implementation(changes: Changes, model: Any, name: str) -> None:
    if stood_in_for(model.config) or not runs_on_heedful(model):  # a StandIn is equal to the plain name, but differs
        changes.set(model, model.config, IMPLEMENTATION, name)


def stand_in(changes: Changes, model: Any) -> None:
    if not runs_on_heedful(model):  # its parts may share its config
        set_implementation(changes, model, StandIn(implementation_of(model.config)))
    if stood_in_for(model.config) == "eager":
        for parent in model.modules():
            wraps_attention = any(code_of(child).uses_interface for child in parent.children())
            if wraps_attention and type(parent).__name__.endswith("Attention"):
                changes.add_pre_hook(parent, note_hooks_of_parent)


def step_aside(model: Any) -> None:
    """For a config that was copied from an accelerated model's, and so has no record of the change."""
    if own := stood_in_for(model.config):
        setattr(model.config, IMPLEMENTATION, own)
