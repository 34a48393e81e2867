"""What a fitted linearization costs in quality, and from which length it pays."""

import inspect
from statistics import mean, median
from typing import Any

import torch
from torch import Tensor

from heedful._models import accelerate, linearize
from heedful._tools.diagnose.profile.measurements import Linearization
from heedful._tools.diagnose.profile.subject import at_real_tokens, named_tensors, position_limit, stand_in
from heedful._tools.diagnose.timing import interleaved

_SHORTEST, _LONGEST, _MOST_SECONDS = 256, 32768, 3.0


def _with_labels(model: Any, piece: dict[str, Any]) -> dict[str, Any]:
    """A decoder's are its own tokens."""
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    if "labels" in piece or not (is_decoder and "input_ids" in piece):
        return piece
    ids = piece["input_ids"]
    return piece | {"labels": ids.where(piece.get("attention_mask", torch.ones_like(ids)) != 0, -100)}


def _quality(exact: Any, linear: Any, pieces: list[dict[str, Any]]) -> tuple[tuple[float, float] | None, float]:
    """Each one's loss, if they have one; and the mean cosine between their outputs."""
    losses, cosines = [], []
    for piece in pieces:
        inputs = {name: x.to(exact.device) if isinstance(x, Tensor) else x for name, x in piece.items()}
        outputs = [model(**_with_labels(model, inputs)) for model in (exact, linear)]
        losses += [[float(out.loss) for out in outputs]] if getattr(outputs[0], "loss", None) is not None else []
        real = inputs["attention_mask"] != 0 if "attention_mask" in inputs else None
        old, new = (at_real_tokens(next(x for x in named_tensors(out).values() if x.ndim), real) for out in outputs)
        cosines.append(float(torch.cosine_similarity(old.float(), new.float(), -1).mean()))
    return (mean(x[0] for x in losses), mean(x[1] for x in losses)) if losses else None, mean(cosines)


def _turning_length(exact: Any, linear: Any, tokens: Tensor) -> tuple[int | None, int]:
    """The first length, of some that double, at which a prompt is faster; and the longest that was tried."""
    bodies = [x.get_encoder() if x.config.is_encoder_decoder else x.base_model for x in (exact, linear)]
    length, limit = 0, min(position_limit(exact), _LONGEST)
    while length < limit and "input_ids" in inspect.signature(bodies[0].forward).parameters:
        length = min(max(2 * length, _SHORTEST), limit)
        ids = tokens.flatten().repeat(length // tokens.numel() + 1)[None, :length].to(exact.device)
        runs = {str(index): lambda body=body, ids=ids: body(input_ids=ids) for index, body in enumerate(bodies)}
        old, new = map(median, interleaved(runs, 3, lambda: None).values())  # type: ignore[arg-type]
        if new < old:
            return length, length
        if old > _MOST_SECONDS:
            break
    return None, length


def fitted_copy(model: Any, data: Any) -> tuple[Any, Linearization]:
    """It is accelerated too. The lengths compare it with an accelerated copy that is exact."""
    from heedful._models.linearizing.data import pieces_in

    if not hasattr(model, "can_generate"):
        raise TypeError(f"data needs a model of Transformers, got a {type(model).__name__}")
    pieces = pieces_in(data, model, least=1, seed=0)
    if not pieces.held_out:
        raise ValueError("data needs at least two samples, so that one can be held out")
    linear = accelerate(linearize(stand_in("model", model), data=pieces.fitted)).eval()
    exact, tokens = accelerate(stand_in("model", model)).eval(), pieces.held_out[0].get("input_ids")
    with torch.no_grad():
        lengths = (None, 0) if tokens is None else _turning_length(exact, linear, tokens)
        return linear, Linearization(*_quality(exact, linear, pieces.held_out), *lengths)
