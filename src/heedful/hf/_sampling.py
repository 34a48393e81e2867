"""Sampling without sorting the vocabulary, for a model on heedful. Every score and every token is Transformers' own.

Where rounding could decide whether a token is kept, Transformers' code decides.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, TopPLogitsWarper

from heedful._frameworks import transformers as private
from heedful._frameworks.torch import arrays
from heedful._frameworks.torch import private as torch_private
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful.hf._implementation import NAME

_LEAST_VOCABULARY = 2048  # a smaller one is sorted as quickly
_BIN_BITS = 20  # those of a probability that are dropped. Each bin is an eighth of an octave
_ROUNDING = 4e-6  # of a cumulative probability, as a share of it


def _is_plain(scores: Any) -> bool:
    is_float32 = is_cpu_memory(scores) and scores.dtype == torch.float32 and not scores.requires_grad
    return is_float32 and scores.ndim == 2 and scores.shape[1] >= _LEAST_VOCABULARY and arrays.is_plain_eager()


def _outside_nucleus(scores: Any, probabilities: Any, mass: float, least_kept: int) -> tuple[Any, bool] | None:
    """For one row in NumPy: the least likely tokens, up to this mass in all. None if that is too close to tell.

    If the edge runs through tokens of equal score, they all stay inside, and the second result is true.
    """
    bins = probabilities.view(np.int32) >> _BIN_BITS
    if not (0 < mass < 1 and np.isfinite(probabilities[0]) and bins.min() >= 0):
        return None
    below = np.bincount(bins, probabilities).cumsum()
    mass *= below[-1]  # the softmax of unsorted scores has lost some of the smallest in its sum
    edge = min(int(below.searchsorted(mass, "right")), len(below) - 1)
    members = np.flatnonzero(bins == edge)
    members = members[scores[members].argsort()]
    masses = np.concatenate([[below[edge - 1] if edge else 0.0], probabilities[members]], dtype=np.float64).cumsum()
    count = np.count_nonzero(masses[1:] <= mass)
    kept = np.count_nonzero(bins > edge) + len(members) - count
    if count == len(members) or kept < least_kept or (abs(masses - mass) <= _ROUNDING * mass).any():
        return None
    least = scores[members[count]]
    return scores < least, bool(count and scores[members[count - 1]] == least)


def _in_nucleus(
    scores: Tensor, masses: list[float], warper: Any, stock: Callable[[], Tensor], may_wait: bool
) -> Tensor:
    if not (_is_plain(scores) and len(scores) and warper.filter_value == -np.inf):
        return stock()
    rows = zip(scores.numpy(), scores.softmax(-1).numpy(), masses, strict=True)
    found = [each for row in rows if (each := _outside_nucleus(*row, warper.min_tokens_to_keep))]
    has_ties = any(is_tied for _, is_tied in found)
    if len(found) < len(scores) or (has_ties and not may_wait):
        return stock()
    kept = torch.from_numpy(np.where([outside for outside, _ in found], np.float32(-np.inf), scores.numpy()))
    return _Drawn.of(kept, stock) if has_ties else kept


class _TopP(TopPLogitsWarper):  # type: ignore[misc]
    may_wait = False

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        stock = functools.partial(super().__call__, input_ids, scores)
        return _in_nucleus(scores, [1 - self.top_p] * len(scores), self, stock, self.may_wait)


class _TopPBeforeDrawing(_TopP):
    may_wait = True


def _top_p_of_each(stock: Callable[..., Tensor], warper: Any, scores: Tensor, tensor_arg: Tensor) -> Tensor:
    """In continuous batching, where each request has its own."""
    masses = (1 - tensor_arg[: len(scores)].view(torch.float32)).tolist()
    return _in_nucleus(scores, masses, warper, functools.partial(stock, warper, scores, tensor_arg), True)


def _top_k_of_each(stock: Callable[..., Tensor], warper: Any, scores: Tensor, tensor_arg: Tensor) -> Tensor:
    counts = tensor_arg[: len(scores)].clamp(max=scores.shape[-1]).long()
    if not (_is_plain(scores) and len(scores) and counts.min() > 0):
        return stock(warper, scores, tensor_arg)
    least = scores.topk(int(counts.max())).values.gather(-1, counts[:, None] - 1)
    return scores.masked_fill(scores < least, warper.filter_value)


def _random_bits(like: Tensor, generator: Any = None) -> Tensor:
    return torch.empty(like.shape, dtype=torch.int64, device="cpu").random_(generator=generator)


def _race(probabilities: Tensor, bits: Tensor) -> Tensor:
    """`multinomial` divides each probability by an exponential draw, and takes the largest. This takes the same random
    bits, but only a token that can win needs their logarithm."""
    winners = []
    for row, own in zip(probabilities.numpy(), bits.numpy(), strict=True):
        kept = np.flatnonzero(row != 0)
        draws = -np.log1p((own[kept] & 2**53 - 1) * -(2.0**-53))
        winners.append([kept[(row[kept] / draws.astype(np.float32)).argmax()]])
    return torch.tensor(winners, device="cpu")


def _is_any_least_likely(probabilities: Tensor, winners: Tensor) -> bool:
    rows = zip(probabilities.numpy(), winners[:, 0].tolist(), strict=True)
    return any(row[winner] == row[row != 0].min() for row, winner in rows)


@functools.cache
def _draws_as_pytorch() -> bool:
    probabilities = torch.ones(4, _LEAST_VOCABULARY, device="cpu")
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    winners = _race(probabilities, _random_bits(probabilities, ours))
    is_same = torch.equal(winners, torch.multinomial(probabilities, 1, generator=theirs))
    return is_same and torch.equal(ours.get_state(), theirs.get_state())


def _keeps_rows(function: Any, scores: Tensor, rest: list[Any], options: dict[str, Any]) -> bool:
    """It is one of the steps that Transformers takes between its processors and its draw."""
    if function is torch.nn.functional.softmax:
        return options["dim"] == -1 and options.get("dtype") is None
    if options or not all(type(x) is int for x in rest):
        return False
    return (
        scores.ndim == 3 if function is Tensor.__getitem__ else function is Tensor.view and rest[-1] == scores.shape[-1]
    )


class _Drawn(Tensor):
    """Final scores, on their way through a softmax to `multinomial`. Any other use gives a plain tensor.

    Only PyTorch's unstable sort says which of the tokens that tie at the nucleus's edge are kept, and 16-bit logits
    often tie. So all are kept until one of them wins a draw, or the scores get any other use.
    """

    exact: Callable[[], Tensor] | None

    @classmethod
    def of(cls, values: Tensor, exact: Callable[[], Tensor] | None = None) -> Tensor:
        drawn = values.as_subclass(cls)
        drawn.exact = exact
        return drawn

    def settled(self) -> Tensor:
        plain, exact, self.exact = self.as_subclass(Tensor), self.exact, None
        return plain.copy_(exact()) if exact else plain

    def draw(self) -> Tensor:
        plain = self.as_subclass(Tensor)
        if not (_is_plain(plain) and plain.min() >= 0 and _draws_as_pytorch()):
            return torch.multinomial(self.settled(), num_samples=1)
        winners = _race(plain, bits := _random_bits(plain))
        return _race(self.settled(), bits) if self.exact and _is_any_least_likely(plain, winners) else winners

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_private.without_subclasses():
            first, *rest = args or (None,)
            if function is torch.multinomial and not rest and kwargs == {"num_samples": 1}:
                return args[0].draw()
            if type(first) is cls and _keeps_rows(function, first, rest, kwargs):
                exact = first.exact and (lambda: function(first.settled(), *rest, **kwargs))
                return cls.of(function(*args, **kwargs), exact)
            for drawn in torch_private.tree_leaves((args, kwargs)):
                if type(drawn) is cls:
                    drawn.settled()
            return function(*args, **kwargs)


class _Drawing(LogitsProcessorList):  # type: ignore[misc]
    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        return _for_drawing(super().__call__(*arguments, **options))


def _for_drawing(scores: Tensor) -> Tensor:
    return _Drawn.of(scores) if _is_plain(scores) else scores


def _processors(stock: Callable[..., Any], model: Any, generation_config: Any, *arguments: Any, **options: Any) -> Any:
    processors, config = stock(model, generation_config, *arguments, **options), generation_config
    if (
        private.implementation_of(model.config) != NAME
        or type(processors) is not LogitsProcessorList
        or not config.do_sample
    ):
        return processors
    only_draws = private.only_draws_from_scores(config)
    for index, processor in enumerate(processors):
        if type(processor) is TopPLogitsWarper and private.is_own_function(TopPLogitsWarper.__call__):
            is_last = only_draws and index == len(processors) - 1
            processors[index] = quick = object.__new__(_TopPBeforeDrawing if is_last else _TopP)
            quick.__dict__ = processor.__dict__  # it may be the user's own, who may go on changing it
    return _Drawing(processors) if only_draws else processors


def _list_for_batches(
    stock: Callable[..., None], processors: Any, logits_processor: Any, *arguments: Any, **options: Any
) -> None:
    stock(processors, logits_processor, *arguments, **options)
    processors.is_heedfuls = type(logits_processor) is _Drawing


def _scores_of_batch(stock: Callable[..., Tensor], processors: Any, *arguments: Any, **options: Any) -> Tensor:
    scores = stock(processors, *arguments, **options)
    return _for_drawing(scores) if getattr(processors, "is_heedfuls", False) else scores


def install() -> None:
    private.wrap_sampling(_processors, _list_for_batches, _scores_of_batch, _top_p_of_each, _top_k_of_each)
