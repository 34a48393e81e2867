"""Recording a user's score or mask function, and evaluating it for a call in array operations."""

import math
from collections.abc import Callable, Collection
from typing import Any

from heedful._core.arrays import Array, Arrays, indices
from heedful._core.checks import type_name, with_rank
from heedful._core.functions.evaluation import evaluate_on_tables
from heedful._core.functions.language import INDICES, Function, parse
from heedful._core.functions.recorder import Recorder, Value
from heedful._frameworks import Framework
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.attention.visibility import Places

_ARGUMENTS = {"score_mod": "(score, b, h, i, j)", "mask_mod": "(b, h, i, j)"}
_RESULTS = {
    "score_mod": ("float", "return a floating-point score; a rule that keeps or hides pairs goes in block_mask"),
    "mask_mod": ("bool", "return a comparison, in which True keeps the pair; a change to the scores goes in score_mod"),
}


def record(
    arrays: Framework, name: str, function: Any, device: Any, zeros: Collection[str] = ()
) -> tuple[Recorder, Value]:
    """Run it once on symbols, and give its result. The indices that are named in `zeros` are 0."""
    if not callable(function):
        raise TypeError(f"{name} must be a function of {_ARGUMENTS[name]}, got {type_name(function)}")
    recorder, kind = Recorder(name), "int64" if arrays.has_int64() else "int32"
    arguments = [recorder.add("score", "float")] if name == "score_mod" else []
    for index in INDICES:
        value = recorder.number(0, "int32") if index in zeros else recorder.add(index, "int32")
        arguments.append(recorder.converted(value, kind))
    result, (wanted, cure) = arrays.record(function, recorder, arguments, device), _RESULTS[name]
    if result.kind != wanted:
        raise recorder.refusal(
            f"returns {'a ' + result.kind if result.kind in ('bool', 'float') else 'an integer'}", cure
        )
    return recorder, result


def with_function(arrays: Arrays, call: AttentionCall, role: str, function: Function) -> AttentionCall:
    """`role` is "score" or "mask"."""
    xp, q = arrays.xp, call.q
    fields: dict[str, Any] = {f"{role}_mod": function.text}
    fields[f"{role}_floats"] = with_rank(function.floats, q.ndim)
    fields[f"{role}_integers"] = with_rank(function.integers, q.ndim)
    if call.indices is None:
        batch, heads = tuple(q.shape[:-3]), q.shape[-3]
        places = indices(arrays, math.prod(batch) * heads, q).reshape((*batch, heads, 1, 1))
        fields["indices"] = xp.concat([places // heads, places % heads], axis=-1)
    return call._replace(**fields)


def with_score_mod(arrays: Framework, call: AttentionCall, score_mod: Callable[..., Any]) -> AttentionCall:
    xp, device = arrays.xp, arrays.device_of(call.q)
    recorder, result = record(arrays, "score_mod", score_mod, device)
    dtype = xp.float64 if arrays.dtype_name(call.q) == "float64" else xp.float32
    return with_function(arrays, call, "score", recorder.finish(result, arrays, dtype, device))


def _arguments(call: AttentionCall, at: Places) -> dict[str, Array]:
    return {"sample": call.indices[..., :1], "head": call.indices[..., 1:], "query": at.query, "key": at.key}


def modified_scores(arrays: Arrays, call: AttentionCall, at: Places, scores: Array, visible: Array) -> Array:
    xp, tables = arrays.xp, {"floats": call.score_floats, "integers": call.score_integers}
    arguments = _arguments(call, at) | {"score": scores if visible is None else xp.where(visible, scores, 0.0)}
    results = evaluate_on_tables(arrays, parse(call.score_mod), arguments, tables, visible)
    return xp.where(scores == -math.inf, scores, results)


def kept_pairs(arrays: Arrays, call: AttentionCall, at: Places) -> Array:
    """By the block mask, or None if there is none."""
    if not call.mask_mod:
        return None
    tables = {"floats": call.mask_floats, "integers": call.mask_integers}
    kept = evaluate_on_tables(arrays, parse(call.mask_mod), _arguments(call, at), tables)
    rows, columns = at.query // call.block_shape[0], at.key // call.block_shape[1] * 2
    return call.blocks[..., rows, columns] & (call.blocks[..., rows, columns + 1] | kept)
