"""What an attention's masks and biases hide in one call, as structure wherever they have any."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._core.checks import broadcasts_to, with_rank
from heedful._frameworks.torch import arrays
from heedful._gpu import devices
from heedful._models.recording.attention import Sight
from heedful._models.recording.sides import Misfit
from heedful._models.recording.symbols import FLOATS
from heedful._models.running.packing import CAUSAL, WHOLE, Window


class Seen(NamedTuple):
    """The tensors have the axes (batch, heads, queries, keys), and may broadcast."""

    window: Window = WHOLE
    key_mask: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    rule: Any = None  # Transformers' request for a mask, which gave the window and the key mask
    earlier_keys: int | None = None  # than the first query, if something relies on their number
    is_blind: bool = False  # a query sees no key, and must average the values
    spans: int | None = None  # so many keys
    sinks: Tensor | None = None

    def with_bias(self, bias: Tensor) -> "Seen":
        return self._replace(bias=bias if self.bias is None else self.bias + bias)

    def averaging(self) -> "Seen":
        """With an additive mask in place of the rule, under which the kernel averages the values too."""
        dense = self.rule.dense()
        if dense.dtype == torch.bool:
            lowest = torch.finfo(torch.float32).min
            return Seen(mask=self.mask, bias=torch.where(dense, 0.0 if self.bias is None else self.bias, lowest))
        return Seen(mask=self.mask, bias=self.bias).with_bias(dense)

    def left_padding(self, batch: int, length: int) -> list[int] | None:
        """Of each sample, if the rule is causal and hides nothing else, but for a window."""
        if (self.window[1] != 0 and length > 1) or self.mask is not None or self.bias is not None or self.is_blind:
            return None
        if self.key_mask is None:
            return [0] * batch
        real = self.key_mask[:, 0, 0].expand(batch, -1).numpy()
        return (real.shape[1] - real.sum(1)).tolist() if (real[:, 1:] >= real[:, :-1]).all() else None

    def check(self, batch: int, heads: int, length: int, keys: int, is_static: bool) -> None:
        """A static cache has spare keys, which only a rule is known to hide."""
        if self.earlier_keys not in (None, keys - length):
            raise Misfit("its mask was made for a cache of another length")
        if is_static and self.window[1] != 0:
            raise Misfit("its mask does not hide the spare rows of its static cache")
        for x in self.key_mask, self.mask, self.bias:
            if x is not None and not broadcasts_to(x.shape, (batch, heads, length, (is_static and self.spans) or keys)):
                raise Misfit("its mask or bias does not fit its scores")
        if self.spans is not None and self.spans != keys and not (is_static and self.spans > keys):
            raise Misfit("its mask was made for other keys")


def _with_rule(seen: Seen, rule: Any, sight: Sight) -> Seen | None:
    options = rule.options()
    if "window" not in options or seen.rule is not None or seen.window != WHOLE:
        return None
    real, window = options["key_mask"], options["window"]
    if real is not None and (real.dtype != torch.bool or real.ndim != 2 or seen.key_mask is not None):
        return None
    return seen._replace(
        window=window,
        key_mask=seen.key_mask if real is None else real[:, None, None],
        rule=rule,
        earlier_keys=None if window == WHOLE else int(options["q_offset"]),
        is_blind=not sight.zeroes_if_blind
        and (sight.averages_if_blind or rule.dtype != torch.bool)
        and rule.has_empty_row(),
        spans=rule.shape[3],
    )


def _with_tensor(seen: Seen, term: Tensor, sight: Sight) -> Seen:
    if term.ndim > 4 or term.dtype not in (torch.bool, *FLOATS) or not arrays.holds_its_values(term):
        raise Misfit("its mask or bias is not a plain tensor")
    term = with_rank(term, 4)
    is_of_keys = term.shape[1:3] == (1, 1) and term.shape[3] > 1 and seen.key_mask is None
    if term.dtype == torch.bool and sight.averages_if_blind:
        return seen.with_bias(torch.where(term, 0.0, torch.finfo(torch.float32).min))
    if term.dtype == torch.bool:
        masks = [x for x in (seen.mask, term) if x is not None]
        return (
            seen._replace(key_mask=term)
            if is_of_keys
            else seen._replace(mask=functools.reduce(torch.logical_and, masks))
        )
    if is_of_keys and sight.finds_padding and not term.requires_grad and devices.can_read(term):
        hidden = term == -math.inf
        if not term.masked_fill(hidden, 0).any():  # PyTorch's containers turn a bool mask into this
            return seen._replace(key_mask=~hidden)
    return seen.with_bias(term)


def _of_heads(sinks: Tensor) -> Tensor:
    if sinks.dtype not in FLOATS or any(sinks.shape[dim] > 1 and sinks.stride(dim) for dim in (0, 2)):
        raise Misfit("its sinks are not one number for each head")
    return sinks[:1, :, :1].float()


def seen_in_batch(terms: list[Any], sinks: Tensor | None) -> Seen:
    """In continuous batching, where the cache knows which keys are whose."""
    window = len(terms) == 1 and getattr(type(terms[0]), "stands_for_tensor", False) and terms[0].batch_window()
    if not window:
        raise Misfit("its mask is not the one that continuous batching has made")
    return Seen(window, rule=terms[0], sinks=None if sinks is None else _of_heads(sinks))


def seen_under(sight: Sight, terms: list[Any], length: int, sinks: Tensor | None) -> Seen:
    is_causal = sight.is_causal and not (length == 1 and sight.frees_lone_query)
    seen = Seen(CAUSAL, earlier_keys=0) if is_causal else Seen()
    for term in terms:
        is_rule = getattr(type(term), "stands_for_tensor", False)
        found = _with_rule(seen, term, sight) if is_rule else None
        seen = found or _with_tensor(seen, term.dense() if is_rule else term, sight)
    return seen if sinks is None else seen._replace(sinks=_of_heads(sinks), is_blind=False)
