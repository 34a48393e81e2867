"""Recording a user's score or mask function, and evaluating it for a call in array operations."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from heedful._core.arrays import Array, Arrays, indices
from heedful._core.checks import type_name, with_rank
from heedful._core.functions.dtypes import FLOATING
from heedful._core.functions.evaluation import evaluate_on_tables
from heedful._core.functions.faults import fault_function, raise_where, report_of
from heedful._core.functions.language import INDICES, Function, Node, parse
from heedful._core.functions.recorder import Recorder, Value
from heedful._frameworks import Framework
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.attention.visibility import Places

_ARGUMENTS = {"score_mod": "(score, b, h, i, j)", "mask_mod": "(b, h, i, j)"}
_CURES = {
    "score_mod": "return a floating-point score; a rule that keeps or hides pairs goes in block_mask",
    "mask_mod": "return a comparison, in which True keeps the pair; a change to the scores goes in score_mod",
}


def record(
    arrays: Framework, name: str, function: Any, device: Any, zeros: Collection[str] = (), score_dtype: str = "float32"
) -> tuple[Recorder, Value]:
    """Run it once on symbols, and give its result. The indices that are named in `zeros` are 0."""
    if not callable(function):
        raise TypeError(f"{name} must be a function of {_ARGUMENTS[name]}, got {type_name(function)}")
    recorder, index_dtype = Recorder(name), "int64" if arrays.has_int64() else "int32"
    arguments = [recorder.add("score", score_dtype)] if name == "score_mod" else []
    for index in INDICES:
        value = recorder.number(0, "int32") if index in zeros else recorder.add(index, "int32")
        arguments.append(recorder.converted(value, index_dtype))
    result = arrays.record(function, recorder, arguments, device)
    sort = "a bool" if result.dtype == "bool" else "a float" if result.dtype in FLOATING else "an integer"
    if sort != ("a float" if name == "score_mod" else "a bool"):
        raise recorder.refusal(f"returns {sort}", _CURES[name])
    return recorder, recorder.add("convert", score_dtype if name == "score_mod" else "bool", result)


def index_sizes(call: AttentionCall) -> dict[str, int]:
    *batch, heads, queries, _ = call.q.shape
    return {"sample": math.prod(batch), "head": heads, "query": queries, "key": call.k.shape[-2]}


def unless_raised(arrays: Any, flags: Array, error: str, message: str) -> Array:
    """Raises if any flag is True. Off the CPU that would wait for the device, so there the flags come back."""
    if arrays.has_values(flags):
        if flags.any():
            raise_where(arrays.to_numpy(flags), error, message)
        return flags
    return arrays.raise_where(flags, error, message) if arrays.NAME == "torch" and flags.is_cpu else flags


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
    device, dtype = arrays.device_of(call.q), "float64" if arrays.dtype_name(call.q) == "float64" else "float32"
    recorder, result = record(arrays, "score_mod", score_mod, device, score_dtype=dtype)
    function = recorder.finish(result, arrays, getattr(arrays.xp, dtype), device, index_sizes(call))
    return with_function(arrays, call, "score", function)


def _arguments(call: AttentionCall, at: Places) -> dict[str, Array]:
    return {"sample": call.indices[..., :1], "head": call.indices[..., 1:], "query": at.query, "key": at.key}


def modified_scores(arrays: Arrays, call: AttentionCall, at: Places, scores: Array) -> Array:
    """Of scores that are -inf at the hidden pairs."""
    xp, nodes = arrays.xp, parse(call.score_mod)
    tables = {"floats": arrays.stop_gradient(call.score_floats), "integers": call.score_integers}
    arguments = _arguments(call, at) | {"score": arrays.stop_gradient(scores)}
    # A first run finds the pairs that the function hides itself. There, its slopes may be NaN.
    visible = (scores != -math.inf) & (evaluate_on_tables(arrays, nodes, arguments, tables) != -math.inf)
    trained = tables | {"floats": call.score_floats}
    results = evaluate_on_tables(arrays, nodes, arguments | {"score": xp.where(visible, scores, 0.0)}, trained, visible)
    results = xp.where(visible, results, -math.inf)
    if (fault_nodes := fault_function(call.score_mod)) is None:
        return results
    faults = evaluate_on_tables(arrays, fault_nodes, arguments, tables) & (scores != -math.inf)
    return xp.where(unless_raised(arrays, faults, *report_of("score_mod", call.score_mod)), math.nan, results)


def _verdicts(arrays: Arrays, call: AttentionCall, at: Places, nodes: Sequence[Node]) -> Array:
    tables = {"floats": call.mask_floats, "integers": call.mask_integers}
    return evaluate_on_tables(arrays, nodes, _arguments(call, at), tables)


def _live_and_full(call: AttentionCall, at: Places) -> tuple[Array, Array]:
    rows, columns = at.query // call.block_shape[0], at.key // call.block_shape[1] * 2
    return call.blocks[..., rows, columns], call.blocks[..., rows, columns + 1]


def kept_pairs(arrays: Arrays, call: AttentionCall, at: Places) -> Array:
    """By the block mask, or None if there is none. It keeps a pair with a fault, for `with_mask_faults` to find."""
    if not call.mask_mod:
        return None
    kept, (live, full) = _verdicts(arrays, call, at, parse(call.mask_mod)), _live_and_full(call, at)
    if (fault_nodes := fault_function(call.mask_mod)) is not None:
        kept = kept | _verdicts(arrays, call, at, fault_nodes)
    return live & (full | kept)


def with_mask_faults(arrays: Arrays, call: AttentionCall, at: Places, scores: Array) -> Array:
    """Of scores that are -inf at the hidden pairs."""
    if (fault_nodes := fault_function(call.mask_mod)) is None:
        return scores
    faults = _verdicts(arrays, call, at, fault_nodes) & ~_live_and_full(call, at)[1] & (scores != -math.inf)
    return arrays.xp.where(unless_raised(arrays, faults, *report_of("mask_mod", call.mask_mod)), math.nan, scores)
