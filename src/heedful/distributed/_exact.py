"""What both schemes of exact attention start from: a call that the ranks agree on."""

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from heedful._core.checks import check_flag
from heedful._core.qkv import lse_if
from heedful._core.signature import Takes
from heedful._frameworks import framework_of, front_end
from heedful._frameworks.torch import arrays
from heedful._ops.attention.api import check_option_names
from heedful._ops.attention.block_masks import is_block_mask
from heedful._ops.attention.operation import EXACT
from heedful._ops.attention.options import dense_call, pairwise_options, seeds_for
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.dispatch import choose
from heedful.distributed._agreement import Proposal, agree, check_split, check_tensor, facts_of, proposed_seed
from heedful.distributed._group import Ranks, from_all
from heedful.distributed._spans import in_order

_TAKES = Takes(
    EXACT.signature,
    "bias scales sinks mask key_mask offsets alibi seeds q_offset left right scale softcap dropout heads_last",
)


class SlicedCall(NamedTuple):
    """q, k and v are this rank's. Offsets, padding and the columns of `mask` and `bias` are the whole sequence's."""

    call: AttentionCall
    q_lengths: list[int]
    k_lengths: list[int]
    with_lse: bool
    backend: str | None
    shared_rows: frozenset[str]  # those of "mask" and "bias" that have one row for all queries


def sliced_call(
    ranks: Ranks, function: str, qkv: tuple[Tensor, ...], options: dict[str, Any], split: str, splits: Collection[str]
) -> SlicedCall:
    with_lse, backend = options.pop("return_lse", False), options.pop("backend", None)
    precision = options.pop("precision", None)
    pairs = {name: options.pop(name, None) for name in ("mask", "bias")}

    def propose() -> Proposal:
        check_option_names(function, options)
        if precision is not None:
            raise ValueError(f"{function} runs only at full precision, got precision={precision!r}")
        if is_block_mask(pairs["mask"]):
            raise ValueError(f"{function} does not take a block mask; pass causal, window, key_mask or a dense mask")
        call = dense_call(front_end("torch"), check_tensor("q", qkv[0]), *qkv[1:], **options)
        # A ring needs each row's sum of weights, as return_lse does.
        wanted = lse_if(check_flag("return_lse", with_lse) or function == "ring_attention")
        choose(framework_of(call.q), EXACT, call, wanted, backend)
        if untaken := _TAKES.untaken(call):
            raise ValueError(f"{function} does not take {' or '.join(untaken)}")
        given = {name: x is not None for name, x in pairs.items()}
        facts = facts_of(call, split=check_split(split, splits), return_lse=with_lse, backend=backend, **given)
        return Proposal(call, facts, [call.q.shape[-2], call.k.shape[-2], proposed_seed(call)])

    def propose_pairs() -> Proposal:
        found = call._replace(**pairwise_options(arrays, call.q, sum(k_lengths), **pairs))
        return Proposal(found, facts_of(found), [x is not None and x.shape[-2] == 1 for x in (found.mask, found.bias)])

    call, (q_lengths, k_lengths, seeds) = agree(ranks, function, qkv[0], propose)
    shared: frozenset[str] = frozenset()
    if any(x is not None for x in pairs.values()):  # their shapes can be checked only now that Lk is known
        call, single_rows = agree(ranks, function, qkv[0], propose_pairs)
        shared = frozenset(
            name for name, flags in zip(pairs, single_rows, strict=True) if all(flags) and max(q_lengths) > 1
        )
    if call.dropout and call.seeds is None:
        call = call._replace(seeds=seeds_for(arrays, seeds[0], call))
    if call.key_mask is not None:
        call = call._replace(key_mask=in_order(from_all(ranks, call.key_mask, -1, k_lengths), -1, split))
    if call.q_offset is None and call.offsets is None:
        call = call._replace(q_offset=sum(k_lengths) - sum(q_lengths))
    return SlicedCall(call, q_lengths, k_lengths, with_lse, backend, shared)


def as_asked(sliced: SlicedCall, out: Tensor, lse: Tensor | None) -> Any:
    """From heads-first results."""
    out = out.swapaxes(-2, -3).contiguous() if sliced.call.heads_last else out
    return (out, lse[..., 0]) if sliced.with_lse and lse is not None else out
