"""The calls on which a new variant of exact attention is checked and timed."""

from typing import Any

from heedful._gpu import samples
from heedful._ops.attention.spec import SIGNATURE, AttentionCall
from heedful._ops.attention.triton.tilings import has_few_rows


def with_mild_options(call: Any, **numbers: float | None) -> Any:
    """A kernel is compiled for which options are given, not for their values. With these, rounding stays small."""
    unit = call.q.shape[-1] ** -0.5
    numbers |= {"scale": unit if (call.scale or 0) > 0 else -unit, "softcap": 3.0, "first_query": 5, "first_key": 7}
    given = {name: value for name, value in numbers.items() if getattr(call, name, None) is not None}
    if getattr(call, "dropout", 0):
        given["dropout"] = 0.25
    for name, size in ("scales", unit), ("alibi", 0.02):
        if getattr(call, name, None) is not None:
            given[name] = (getattr(call, name).abs() / 4 + 0.5) * size
    return call._replace(**given)


def _sample(call: AttentionCall, lengths: dict[str, int], batch: int, left: int) -> AttentionCall:
    lengths |= {"sequences": samples.SEQUENCES, "boundaries": samples.SEQUENCES + 1}
    sample, offset = samples.resized(SIGNATURE, call, lengths, batch), lengths["keys"] - lengths["queries"]
    if call.q_bounds is not None:
        sample = sample._replace(
            q_bounds=samples.boundaries(sample.q_bounds, lengths["queries"]),
            k_bounds=samples.boundaries(sample.k_bounds, lengths["keys"]),
        )
    if call.offsets is not None:
        sample = sample._replace(offsets=sample.offsets + offset)
    return with_mild_options(sample, q_offset=offset, left=left, right=call.right and 20)


def few_queries(call: Any, kv_heads: int) -> int | None:
    """For a sample that decodes, if the call does."""
    heads, queries = call.q.shape[-3:-1]
    if not has_few_rows(queries * (heads // kv_heads), call.sequences):
        return None
    return queries if call.q_bounds is None else max(queries // call.sequences, 1) * samples.SEQUENCES


def checked_sample(call: AttentionCall, infers: bool) -> AttentionCall:
    """It has whole blocks and edges, and if it decodes, enough keys to split them."""
    kv_heads, keys = call.k.shape[-3:-1]
    few = few_queries(call, kv_heads) if infers else None
    keys = (608 if few else 304) - (3 if keys % 16 else 0)  # a bias is aligned if the call's is
    lengths = samples.head_counts(call.q.shape[-3], kv_heads) | {"queries": few or 200, "keys": keys}
    return _sample(call, lengths, batch=2, left=keys - 30)


def timed_sample(call: AttentionCall) -> AttentionCall:
    length = (4096 if call.bias is None and call.mask is None else 1024) - (3 if call.k.shape[-2] % 16 else 0)
    lengths = samples.timed_head_counts(call.q.shape[-3], call.k.shape[-3])
    return _sample(call, lengths | {"queries": length, "keys": length}, batch=1, left=length // 4)
