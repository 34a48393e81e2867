"""From the user's `data` to the *pieces* of a fit: the model's inputs for one step each."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._core.checks import type_name

Piece = dict[str, Any]
PIECE_TOKENS = 512
_MOST_PIECES_READ, _MOST_HELD_OUT = 2048, 4
_MASKS = {
    "input_ids": "attention_mask",
    "inputs_embeds": "attention_mask",
    "decoder_input_ids": "decoder_attention_mask",
}
_IGNORED_LABEL = -100


class Pieces(NamedTuple):
    fitted: list[Piece]
    held_out: list[Piece]  # none, if there is only one sample


def too_short(least: int, longest: int | None = None) -> ValueError:
    found = "" if longest is None else f", and its longest has {longest}" if longest else ", and it is empty"
    return ValueError(f"data needs a sample of at least {least} real tokens, so that a key is beyond the window{found}")


def _as_tensor(name: str, value: Any) -> Any:
    is_numbers = isinstance(value, list) and value and not isinstance(value[0], str)
    try:
        return torch.as_tensor(value) if is_numbers or hasattr(value, "__array_interface__") else value
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} in data is no tensor; tokenize with padding=True, return_tensors='pt'") from error


def _batch(given: Any, model: Any) -> Piece:
    if not isinstance(given, Mapping):
        raise TypeError(f"data must give dicts of the model's inputs, as a tokenizer does, got {type_name(given)}")
    batch = {name: _as_tensor(name, value) for name, value in given.items()}
    if getattr(batch.get("input_ids"), "ndim", 0) == 1:
        batch = {name: x[None] if isinstance(x, Tensor) else x for name, x in batch.items()}
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        if getattr(batch.get("labels"), "ndim", 0) == 2:
            batch.setdefault("decoder_attention_mask", batch["labels"] != _IGNORED_LABEL)
        elif "decoder_input_ids" not in batch:  # only the encoder is fitted then
            rows = len(next(x for x in batch.values() if isinstance(x, Tensor)))
            batch["decoder_input_ids"] = torch.zeros(rows, 1, dtype=torch.long)
    return batch


def length_of(piece: Piece) -> int | None:
    """The real tokens of its longest sequence; None if that takes the model to tell, as for an image."""
    if any(isinstance(x, Tensor) and x.ndim > 2 and name not in _MASKS for name, x in piece.items()):
        return None
    lengths = [x.shape[1] for name, x in piece.items() if name in _MASKS and piece.get(_MASKS[name]) is None]
    masks = (piece.get(name) for name in _MASKS.values())
    return max([*lengths, *(int((mask != 0).sum(1).max()) for mask in masks if mask is not None)], default=None)


def _pieces_of(batch: Piece) -> Iterator[Piece]:
    sizes = {len(x) for x in batch.values() if isinstance(x, Tensor) and x.ndim}
    if len(sizes) != 1:  # it is not known which rows belong together
        yield batch
        return
    rows = sizes.pop()
    step = max(min(PIECE_TOKENS // (length_of(batch) or PIECE_TOKENS), rows // 2), 1) if rows else 1
    for first in range(0, rows, step):
        yield {name: x[first : first + step] if getattr(x, "ndim", 0) else x for name, x in batch.items()}


def pieces_in(data: Any, model: Any, least: int, seed: int) -> Pieces:
    """In a random order, and only those with a sequence of `least` tokens."""
    if isinstance(data, str | Tensor) or not isinstance(data, Iterable | torch.utils.data.Dataset):
        raise TypeError(f"data must be an iterable of dicts of the model's inputs, got {type_name(data)}")
    batches = (_batch(given, model) for given in ([data] if isinstance(data, Mapping) else data))  # type: ignore[union-attr]
    pieces = list(itertools.islice((piece for batch in batches for piece in _pieces_of(batch)), _MOST_PIECES_READ))
    lengths = [least if length is None else length for length in map(length_of, pieces)]
    if not (usable := [piece for piece, length in zip(pieces, lengths, strict=True) if length >= least]):
        raise too_short(least, max(lengths, default=0))
    random.Random(seed).shuffle(usable)
    held_out = min(max(len(usable) // 10, 1), _MOST_HELD_OUT, len(usable) - 1)
    return Pieces(usable[held_out:], usable[:held_out])
