"""Whether a layer computes the positions whose mask is 0: as the user chose, or else unless nothing can read them."""

import weakref
from typing import Any

from torch import Tensor, nn

from heedful._models.patches import Changes
from heedful._models.transformers.readers import why_padding_is_read

CHOICES = {"keep": True, "skip": False, None: None}
KEEPS_PADDING = "_heedful_keeps_padding"  # set on each layer, to one of the CHOICES
# For the report: the mask of the last padded call, if that computed its padding without being told to, and why.
_unskipped: "weakref.WeakKeyDictionary[nn.Module, tuple[Tensor, str]]" = weakref.WeakKeyDictionary()


def check_choice(padding: Any) -> None:
    if not (padding is None or (isinstance(padding, str) and padding in CHOICES)):
        raise ValueError(f"padding must be 'keep', 'skip' or None, got {padding!r}")


def keeps_padding(layer: nn.Module) -> bool | None:
    return vars(layer).get(KEEPS_PADDING)


def choose(changes: Changes, layers: list[nn.Module], parts: list[nn.Module], padding: str | None) -> None:
    """Without a choice, padding that was kept stays kept. A part of a layer cannot tell what the rest does with it."""
    for part in parts:
        if not keeps_padding(part):
            changes.set(part, part, KEEPS_PADDING, True)
    for layer in layers:
        _unskipped.pop(layer, None)
        keeps = True if padding is None and keeps_padding(layer) else CHOICES[padding]
        if keeps is not keeps_padding(layer):
            changes.set(layer, layer, KEEPS_PADDING, keeps)


def kept_positions(layer: nn.Module, real: Tensor | None, config: Any, is_decoder: bool) -> Tensor | bool:
    """Which positions are computed though their mask may be 0: all, none, or those that are True.

    An encoder without a Transformers `config` has no known reader. A decoder skips at most the padding on the left.
    """
    keeps = keeps_padding(layer)
    if real is None or keeps:
        return True
    if keeps is False and not is_decoder:
        return False
    kept = ~real.any(1, keepdim=True)  # where a query sees no key, its own code may average the padding
    kept = kept | (real.cumsum(1) > 0) if is_decoder else kept
    if keeps is False:
        return kept
    if (computed := kept | real).all():
        return True
    is_pytorchs = config is None and not is_decoder
    if reason := "its states are returned" if is_pytorchs else why_padding_is_read(layer, config, is_decoder):
        _unskipped[layer] = computed, reason
        return True
    _unskipped.pop(layer, None)
    return kept


def note_on(layer: nn.Module) -> str | None:
    """What skipping would have saved the last padded call that began at this layer."""
    if layer not in _unskipped:
        return None
    computed, reason = _unskipped[layer]
    share = int(computed.sum()) / computed.numel()
    return (
        f'its last padded call computed the padding, because {reason}; accelerate(model, padding="skip") would leave '
        f"out {1 - share:.0%} of the positions, and make the layers up to {1 / share:.2f}x as fast"
    )
