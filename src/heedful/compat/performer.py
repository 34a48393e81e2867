"""performer-pytorch's layers and stacks, with its arguments and its `state_dict`s."""

from heedful.compat._performer_attention import (  # noqa: F401  pickled layers name the private one
    CrossAttention,
    FastAttention,
    SelfAttention,
    _BlockAttention,
    causal_dot_product,
)
from heedful.compat._performer_lm import AutoregressiveWrapper, PerformerLM
from heedful.compat._performer_stack import Performer

__all__ = [
    "AutoregressiveWrapper",
    "CrossAttention",
    "FastAttention",
    "Performer",
    "PerformerLM",
    "SelfAttention",
    "causal_dot_product",
]
