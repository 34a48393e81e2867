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


@functools.cache
def _sorts_stably() -> bool:
    """Among equal scores, the order of PyTorch's sort decides which are kept."""
    scores = (torch.arange(_LEAST_VOCABULARY, device="cpu") % 7).float()[None]
    return torch.equal(scores.sort().indices, scores.sort(stable=True).indices)


def _outside_nucleus(scores: Any, probabilities: Any, mass: float, least_kept: int) -> Any:
    """For one row in NumPy: the least likely tokens, up to this mass in all. None if that is too close to tell."""
    bins = probabilities.view(np.int32) >> _BIN_BITS
    if not (0 < mass < 1 and np.isfinite(probabilities[0]) and bins.min() >= 0):
        return None
    below = np.bincount(bins, probabilities).cumsum()
    mass *= below[-1]  # the softmax of unsorted scores has lost some of the smallest in its sum
    edge = min(int(below.searchsorted(mass, "right")), len(below) - 1)
    members, outside = np.flatnonzero(bins == edge), bins < edge
    members = members[scores[members].argsort(kind="stable")]
    masses = np.concatenate([[below[edge - 1] if edge else 0.0], probabilities[members]], dtype=np.float64).cumsum()
    outside[members[masses[1:] <= mass]] = True
    is_clear = (abs(masses - mass) > _ROUNDING * mass).all() and len(scores) - np.count_nonzero(outside) >= least_kept
    return outside if is_clear else None


def _in_nucleus(scores: Tensor, masses: list[float], warper: Any) -> Tensor | None:
    if not (_is_plain(scores) and _sorts_stably()):
        return None
    rows = zip(scores.numpy(), scores.softmax(-1).numpy(), masses, strict=True)
    outside = [_outside_nucleus(*row, warper.min_tokens_to_keep) for row in rows]
    if any(row is None for row in outside):
        return None
    return torch.from_numpy(np.where(outside, np.float32(warper.filter_value), scores.numpy()))


class _TopP(TopPLogitsWarper):  # type: ignore[misc]
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        kept = _in_nucleus(scores, [1 - self.top_p] * len(scores), self)
        return super().__call__(input_ids, scores) if kept is None else kept


def _top_p_of_each(stock: Callable[..., Tensor], warper: Any, scores: Tensor, tensor_arg: Tensor) -> Tensor:
    """In continuous batching, where each request has its own."""
    kept = _in_nucleus(scores, (1 - tensor_arg[: len(scores)].view(torch.float32)).tolist(), warper)
    return stock(warper, scores, tensor_arg) if kept is None else kept


def _top_k_of_each(stock: Callable[..., Tensor], warper: Any, scores: Tensor, tensor_arg: Tensor) -> Tensor:
    counts = tensor_arg[: len(scores)].clamp(max=scores.shape[-1]).long()
    if not (_is_plain(scores) and len(scores) and counts.min() > 0):
        return stock(warper, scores, tensor_arg)
    least = scores.topk(int(counts.max())).values.gather(-1, counts[:, None] - 1)
    return scores.masked_fill(scores < least, warper.filter_value)


def _race(probabilities: Tensor, generator: Any = None) -> Tensor:
    """`multinomial` divides each probability by an exponential draw, and takes the largest. This takes the same random
    bits, but only a token that can win needs their logarithm."""
    bits = torch.empty(probabilities.shape, dtype=torch.int64, device="cpu").random_(generator=generator).numpy()
    winners = []
    for row, own in zip(probabilities.numpy(), bits, strict=True):
        kept = np.flatnonzero(row != 0)
        draws = -np.log1p((own[kept] & 2**53 - 1) * -(2.0**-53))
        winners.append([kept[(row[kept] / draws.astype(np.float32)).argmax()]])
    return torch.tensor(winners, device="cpu")


@functools.cache
def _draws_as_pytorch() -> bool:
    probabilities, (ours, theirs) = (
        torch.ones(4, _LEAST_VOCABULARY, device="cpu"),
        (torch.Generator().manual_seed(0) for _ in range(2)),
    )
    is_same = torch.equal(_race(probabilities, ours), torch.multinomial(probabilities, 1, generator=theirs))
    return is_same and torch.equal(ours.get_state(), theirs.get_state())


class _Drawn(Tensor):
    """Final scores, on their way through a softmax to `multinomial`. Any other use gives a plain tensor."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_private.without_subclasses():
            if function is torch.multinomial and len(args) == 1 and kwargs == {"num_samples": 1}:
                plain = args[0].as_subclass(Tensor)
                if _is_plain(plain) and plain.min() >= 0 and _draws_as_pytorch():
                    return _race(plain)
            found = function(*args, **kwargs)
            return (
                found.as_subclass(cls)
                if function in (torch.nn.functional.softmax, Tensor.view, Tensor.__getitem__)
                else found
            )


class _Drawing(LogitsProcessorList):  # type: ignore[misc]
    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        return _for_drawing(super().__call__(*arguments, **options))


def _for_drawing(scores: Tensor) -> Tensor:
    return scores.as_subclass(_Drawn) if _is_plain(scores) else scores


def _processors(stock: Callable[..., Any], model: Any, generation_config: Any, *arguments: Any, **options: Any) -> Any:
    processors, config = stock(model, generation_config, *arguments, **options), generation_config
    if (
        private.implementation_of(model.config) != NAME
        or type(processors) is not LogitsProcessorList
        or not config.do_sample
    ):
        return processors
    for index, processor in enumerate(processors):
        if type(processor) is TopPLogitsWarper and private.is_own_function(TopPLogitsWarper.__call__):
            processors[index] = quick = object.__new__(_TopP)
            quick.__dict__ = processor.__dict__  # it may be the user's own, who may go on changing it
    return _Drawing(processors) if private.only_draws_from_scores(config) else processors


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
