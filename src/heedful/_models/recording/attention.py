"""Recording attention: a call of SDPA, or two products with a softmax between them."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from heedful._core.qkv import LARGEST_HEAD
from heedful._models.recording.lengths import BATCH, KEYS, THREAD, TOKENS, Unrecordable, length_for, primes_in
from heedful._models.recording.rows import new_row
from heedful._models.recording.sides import Side
from heedful._models.recording.symbols import Symbol, of_row, symbol
from heedful._ops.stand_in import PRECISION
from heedful._ops.transformer.spec import ATTENTION, CACHED_KEYS, GIVEN_KEYS, OWN_KEYS, Attention, Cells, Far

_ABSORBING, _NEGLIGIBLE = -1e30, -1e4  # a score that is added to the first is lost; the second has no weight
_LOWEST = torch.finfo(torch.float32).min


class Sight(NamedTuple):
    """What the queries may see."""

    terms: tuple[Side, ...] = ()  # masks, in which True keeps; and biases
    is_causal: bool = False  # counted from the first key
    frees_lone_query: bool = False  # then it sees all keys all the same, as in Transformers
    averages_if_blind: bool = False  # a query that its masks leave no key takes the mean of all values
    zeroes_if_blind: bool = False  # it gets zeros, even under a mask that is added, as in heedful's own attention
    finds_padding: bool = False  # a bias for the keys is worth reading, to see whether it only hides some
    sinks: Side | None = None  # for each head, one more logit in the softmax


class CacheAccess(NamedTuple):
    """How each call finds room for its keys and values. Both functions get its arguments."""

    reserve: Callable[..., Any]
    may_share: Callable[..., bool] = lambda arguments: False  # pages among its samples
    is_paged: bool = False  # it is that of continuous batching


class Attended(NamedTuple):
    """What a call needs for one attention, beside the graph."""

    spec: Attention
    sight: Sight
    in_int8: bool = False
    cache: CacheAccess | None = None
    given: tuple[Side, Side] | None = None  # keys and values
    in_python: Side | None = None  # a function of q, k and v that takes the kernel's place
    takes_packing: bool = False  # the code that was recorded can be given packed tokens
    shared_as: Any = None  # layers with the same arguments have the same masks if this is equal, and not None


class CacheUpdate(NamedTuple):
    new: tuple[Cells, Cells]  # the token's keys and values, (heads, size)
    held: tuple[Cells, Cells]  # what stands for those of all tokens
    cache: CacheAccess


def heads_of(x: Symbol, along: int = TOKENS) -> Cells:
    """(heads, size), of a tensor that is (batch, heads, along, size)."""
    if x.ndim != 4 or x.row.axes != {BATCH: (0, 1), along: (2, 1)} or (x.shape[0], x.shape[2]) != (BATCH, along):
        if x.ndim == 4 and x.row.axes == {TOKENS: (0, 1), BATCH: (2, 1)}:
            THREAD.recorder.attends_along_batch = True
        raise Unrecordable("attends along another axis than its tokens'")
    return x.row.cells[0, :, 0]


def cached(k: Symbol, v: Symbol, cache: CacheAccess) -> list[Symbol]:
    """All the keys and values of a cache, after it has got these. Only attention may read them."""
    new = heads_of(k), heads_of(v)
    rows = [new_row("held", (1, len(x), 1, x.shape[1]), {BATCH: (0, 1), KEYS: (2, 1)}) for x in new]
    THREAD.recorder.updates.append(CacheUpdate(new, (rows[0].cells[0, :, 0], rows[1].cells[0, :, 0]), cache))
    return [of_row(row, k.dtype) for row in rows]


def distinct_heads(keys: Cells, values: Cells) -> list[Cells]:
    """Without the copies that a model makes for grouped queries."""
    for group in range(len(keys), 0, -1):
        if len(keys) % group == 0 and all(np.array_equal(x, x[::group].repeat(group, 0)) for x in (keys, values)):
            break
    return [keys[::group], values[::group]]


def _keys(k: Symbol, v: Symbol) -> tuple[str, list[Cells], dict[str, Any]]:
    """Their kind, their operands, and the fields of an `Attended`."""
    if k.side and v.side:
        return GIVEN_KEYS, [], {"given": (k.side, v.side)}
    along, updates = KEYS if k.shape[2] == KEYS else TOKENS, THREAD.recorder.updates
    found = distinct_heads(heads_of(k, along), heads_of(v, along))
    if along == TOKENS:
        return OWN_KEYS, found, {}
    for index, update in enumerate(updates):
        if all(map(np.array_equal, found, update.held)):
            return CACHED_KEYS, list(update.new), {"cache": updates.pop(index).cache}
    raise Unrecordable("attends to a part of its cache, or to its cache twice")


def attend(q: Symbol, k: Symbol, v: Symbol, scale: Any, softcap: Any, sight: Sight, **fields: Any) -> Symbol:
    """All are (batch, heads, length, size)."""
    recorder, queries = THREAD.recorder, heads_of(q)
    if not (k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and (k.shape[0], k.shape[3]) == (BATCH, q.shape[3])):
        raise Unrecordable("has queries, keys and values whose shapes do not fit together")
    if q.shape[1] % k.shape[1] or max(q.shape[3], v.shape[3]) > LARGEST_HEAD:
        raise Unrecordable("has heads of a number or size that the kernels do not take")
    if not (scale is None or isinstance(scale, int | float)) or any(term is None for term in sight.terms):
        raise Unrecordable("has a scale, mask or bias that depends on its input")
    if recorder.autocast is None and not q.dtype == k.dtype == v.dtype:
        raise Unrecordable("has queries, keys and values of different dtypes")
    kind, operands, more = _keys(k, v)
    sizes = q.shape[1], len(operands[0]) if operands else k.shape[1], q.shape[3], v.shape[3]
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    spec = Attention(f"attention{len(recorder.attentions)}", *sizes, scale, softcap and float(softcap), kind)
    places = tuple(term.argument for term in sight.terms)
    shared_as = None if None in places or sight.sinks else (places, *sight[1:])
    in_int8 = vars(recorder.parts[0]).get(PRECISION) is not None and not fields.get("in_python")
    recorder.attentions.append(Attended(spec, sight, in_int8, shared_as=shared_as, **more, **fields))
    out = new_row(ATTENTION, (1, spec.heads, 1, spec.value_dim), q.row.axes, [queries, *operands], spec)
    return of_row(out, recorder.autocast or v.dtype)


def linearized(inputs: list[Symbol], scale: Any, mask: Side, far: Far, cache: CacheAccess | None) -> Symbol:
    """Of q, k and v, and perhaps q and k once more, for the maps."""
    recorder, (q, k, v) = THREAD.recorder, inputs[:3]
    if (
        not (scale is None or isinstance(scale, int | float))
        or mask is None
        or max(q.shape[3], v.shape[3]) > LARGEST_HEAD
    ):
        raise Unrecordable("has a scale, a mask or heads that the kernels do not take")
    sizes, scale = (
        (q.shape[1], k.shape[1], q.shape[3], v.shape[3]),
        q.shape[3] ** -0.5 if scale is None else float(scale),
    )
    spec = Attention(
        f"attention{len(recorder.attentions)}", *sizes, scale, None, CACHED_KEYS if cache else OWN_KEYS, far
    )
    sight = Sight((mask,), zeroes_if_blind=True)
    shared_as = None if mask.argument is None else ((mask.argument,), *sight[1:])
    recorder.attentions.append(Attended(spec, sight, cache=cache, shared_as=shared_as))
    out = new_row(ATTENTION, (1, spec.heads, 1, spec.value_dim), q.row.axes, list(map(heads_of, inputs)), spec)
    return of_row(out, recorder.autocast or v.dtype)


def sdpa(
    query: Symbol,
    key: Symbol,
    value: Symbol,
    attn_mask: Symbol | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Symbol:
    if not (enable_gqa or key.shape[1] in (1, query.shape[1])) or (is_causal and attn_mask is not None):
        raise Unrecordable("has arguments that PyTorch may refuse")
    THREAD.recorder.draws |= dropout_p > 0
    terms: Any = () if attn_mask is None else (attn_mask.side,)
    return attend(query, key, value, scale, None, Sight(terms, bool(is_causal)))


class Scores(NamedTuple):
    """scale * q . k, under a softcap, plus the terms."""

    q: Symbol
    k: Symbol
    scale: float = 1.0
    softcap: float | None = None
    terms: tuple[Symbol, ...] = ()
    is_closed: bool = False  # no further term may come
    are_weights: bool = False  # the softmax has been taken
    sinks: Symbol | None = None  # then they are one more column, until the weights are cut off from it
    is_shifted: bool = False  # by each row's largest, so only a softmax may follow
    is_largest: bool = False  # it is each row's largest, which may only be subtracted from that row


def _by_heads(x: Symbol, leading: Any) -> Symbol:
    """As (batch, heads, rows, columns), where `leading` are the sizes that it broadcasts to before the last two."""
    if len(leading) == 2 and leading[0] == BATCH and x.ndim <= 4:
        return x
    call, last = THREAD.recorder.call, [length_for(size) for size in (1, 1, *x.shape)[-2:]]
    whole = call(Tensor.expand, (x, [*map(length_for, leading), *last]))
    return call(Tensor.reshape, (whole, [length_for(BATCH), -1, *last]))


def multiply(left: Symbol, right: Symbol) -> Symbol | None:
    """Either of attention's products; None for any other."""
    if min(left.ndim, right.ndim) < 3 or left.side or right.view_of_weight:
        return None
    leading, scores = left.shape[:-2], left.scores
    if scores is None:
        if not primes_in(right.shape[-1]):
            return None
        k = THREAD.recorder.call(Tensor.transpose, (_by_heads(right, leading), -1, -2))
        dtype = THREAD.recorder.autocast or left.dtype
        return symbol((*left.shape[:-1], right.shape[-1]), dtype, scores=Scores(_by_heads(left, leading), k))
    if not scores.are_weights or not primes_in(left.shape[-1]):
        raise Unrecordable("has an attention without a softmax")
    q, k, v = scores.q, scores.k, _by_heads(right, leading)
    q = of_row(q.row, v.dtype)  # the scores may have been computed in float32
    k = k if k.side else of_row(k.row, v.dtype)
    sinks = None if scores.sinks is None else scores.sinks.side
    out = attend(q, k, v, scores.scale, scores.softcap, Sight(tuple(term.side for term in scores.terms), sinks=sinks))
    return of_row(out.row.reshaped([*leading, TOKENS, -1]), out.dtype)


def _number(x: Any) -> float:
    found = THREAD.recorder.constant_in(x) if isinstance(x, Tensor) else x
    if found is None or THREAD.recorder.has_lengths:
        raise Unrecordable("changes attention's scores in a way that the kernels cannot")
    return float(found)


def _scaled(scores: Scores, factor: float) -> Scores:
    if scores.terms or (scores.softcap and factor <= 0):
        terms = tuple(THREAD.recorder.call(torch.mul, (term, factor)) for term in scores.terms)
        if factor <= 0 or scores.is_closed or any(term.dtype == torch.bool for term in scores.terms):
            raise Unrecordable("scales attention's scores after masking them")
        scores = scores._replace(terms=terms)
    return scores._replace(scale=scores.scale * factor, softcap=scores.softcap and scores.softcap * factor)


def _hidden(scores: Scores, mask: Symbol, fill: float) -> Scores:
    """With `fill` in place of the scores where the mask is True."""
    call, biases = THREAD.recorder.call, [term for term in scores.terms if term.dtype != torch.bool]
    if fill == -math.inf:
        return scores._replace(terms=(*scores.terms, call(torch.logical_not, (mask,))))
    if fill > (_ABSORBING if scores.terms else _NEGLIGIBLE) or len(biases) < len(scores.terms):
        raise Unrecordable("puts a number in place of some of attention's scores")
    bias = biases[0] if biases else 0.0
    for other in biases[1:]:
        bias = call(torch.add, (bias, other))
    term = call(torch.where, (mask, fill if fill <= _ABSORBING else _LOWEST, bias))
    return scores._replace(terms=(term,), is_closed=fill > _ABSORBING)


def _changed(x: Symbol, name: str, *args: Any, **kwargs: Any) -> Scores:
    scores, others, call = x.scores, [arg for arg in args if arg is not x], THREAD.recorder.call
    if scores.are_weights or len(others) != len(args) - 1:
        raise Unrecordable("uses attention's weights")
    sides = [_by_heads(arg, x.shape[:-2]) if type(arg) is Symbol and arg.side and arg.ndim else None for arg in others]
    if name == "_softmax" and others[0] % x.ndim == x.ndim - 1 and not scores.is_largest:
        return scores._replace(are_weights=True)
    if scores.sinks is not None or scores.is_shifted or scores.is_largest:
        raise Unrecordable("changes attention's scores in a way that the kernels cannot")
    if name == "mul" or (name == "div" and args[0] is x and not kwargs):
        return _scaled(scores, _number(others[0]) if name == "mul" else 1 / _number(others[0]))
    if name == "tanh" and not (scores.terms or scores.softcap):
        return scores._replace(softcap=1.0)
    if name == "add" and sides[0] is not None and not (kwargs or scores.is_closed):
        term = sides[0] if sides[0].is_floating_point() else call(Tensor.float, (sides[0],))
        return scores._replace(terms=(*scores.terms, term))
    if name in ("masked_fill", "where") and sides[0] is not None:
        hides = call(torch.logical_not, (sides[0],)) if name == "where" and args[1] is x else sides[0]
        return _hidden(scores, hides, _number(others[1]))
    raise Unrecordable("changes attention's scores in a way that the kernels cannot")


class _Largest(NamedTuple):
    values: Symbol
    indices: None = None


def largest_score(x: Symbol, dim: Any = None, keepdim: bool = False) -> _Largest:
    if not keepdim or dim not in (-1, x.ndim - 1) or x.scores.are_weights or x.scores.is_largest:
        raise Unrecordable("uses attention's scores")
    return _Largest(symbol((*x.shape[:-1], 1), x.dtype, scores=x.scores._replace(is_largest=True)))


def _with_sinks(parts: Any, dim: int = 0) -> Symbol:
    x, column = parts[0], parts[-1]
    is_last = len(parts) == 2 and x.scores and x.ndim == 4 and dim in (-1, 3) and column.shape == (*x.shape[:3], 1)
    if not (is_last and column.side and x.scores.sinks is None and not any(x.scores[-2:]) and not x.scores.are_weights):
        raise Unrecordable("joins attention's scores with something other than sinks")
    return symbol((*x.shape[:3], x.shape[3] + 1), x.dtype, scores=x.scores._replace(sinks=column))


def on_scores(name: str, *args: Any, **kwargs: Any) -> Symbol:
    if name == "cat":
        return _with_sinks(*args, **kwargs)
    x = next(arg for arg in args if type(arg) is Symbol and arg.scores)
    largest = getattr(args[-1], "scores", None)
    is_own_largest = largest and largest.is_largest and all(map(operator.is_, largest[:-1], x.scores))
    if name == "sub" and is_own_largest and not (x.scores.is_largest or kwargs):  # which a softmax does not notice
        return symbol(x.shape, x.dtype, scores=x.scores._replace(is_shifted=True))
    is_of_weights = x.scores.are_weights and x.scores.sinks is not None and not primes_in(x.shape[-1])
    if name == "slice" and is_of_weights and args[1:4] in ((3, 0, -1), (3, None, -1)) and args[4:] in ((), (1,)):
        return symbol((*x.shape[:3], x.shape[3] - 1), x.dtype, scores=x.scores)
    if name in ("clone", "alias", "detach"):
        return symbol(x.shape, x.dtype, scores=x.scores)
    if name in ("view", "_unsafe_view"):
        known = math.prod(size for size in args[1] if size != -1)
        shape = [x.numel() // known if size == -1 else size for size in args[1]]
        if tuple(shape[-2:]) == x.shape[-2:] and math.prod(shape) == x.numel() and shape[0] % BATCH == 0:
            return symbol(shape, x.dtype, scores=x.scores)
    floats = [arg.dtype for arg in args if type(arg) is Symbol and arg.ndim and arg.is_floating_point()]
    return symbol(x.shape, max(floats, key=lambda dtype: dtype.itemsize), scores=_changed(x, name, *args, **kwargs))
