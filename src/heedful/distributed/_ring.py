"""Exact attention with the queries at home and the keys travelling, while the kernel runs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from heedful._ops.attention.spec import AttentionCall
from heedful._ops.merge import merge_attention
from heedful.distributed._blocks import add_block, block_call, block_gradients, block_results, pairs_of
from heedful.distributed._exact import as_asked, sliced_call
from heedful.distributed._group import Group, Ranks, ranks_of, resized
from heedful.distributed._schedule import Round, Schedule
from heedful.distributed._spans import SPLITS, Span


class _Transfer(NamedTuple):
    requests: list[Any]
    sent: list[Tensor]  # kept until they have left
    received: list[Tensor]

    def wait(self) -> list[tuple[Tensor, Tensor]]:
        """For each span, its keys and values, or their gradients."""
        for request in self.requests:
            request.wait()
        return list(zip(self.received[::2], self.received[1::2], strict=True))


def _start(
    ranks: Ranks, call: AttentionCall, rows: list[Tensor], target: int, spans: Sequence[Span], source: int
) -> _Transfer:
    if target == ranks.own:
        return _Transfer([], [], rows)
    sent = [x.contiguous() for x in rows]
    received = [x.new_empty(resized(x.shape, -2, span.length)) for span in spans for x in (call.k, call.v)]
    sides = (dist.isend, sent, target), (dist.irecv, received, source)
    moves = [dist.P2POp(move, x, group=ranks.group, group_peer=peer) for move, xs, peer in sides for x in xs]
    return _Transfer(dist.batch_isend_irecv(moves) if moves else [], sent, received)


def _arrivals(ranks: Ranks, call: AttentionCall, rounds: Sequence[Round]) -> Iterator[tuple[Round, list[Any]]]:
    """Each round with its keys and values. Those of the next are on their way meanwhile."""

    def fetch(turn: Round) -> _Transfer:
        rows = [span.of(x) for span in turn.outgoing for x in (call.k, call.v)]
        return _start(ranks, call, rows, turn.target, turn.incoming, turn.source)

    transfer = fetch(rounds[0])
    for index, turn in enumerate(rounds, 1):
        blocks = transfer.wait()
        if index < len(rounds):
            transfer = fetch(rounds[index])
        yield turn, blocks


def _wide_zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_zeros(shape, dtype=torch.promote_types(like.dtype, torch.float32))


class _Ring(torch.autograd.Function):
    """Its tensors are q, k, v, bias and scales. No block that came from another rank is kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, schedule: Schedule, call: AttentionCall, backend: Any, *tensors: Any) -> Any:
        rows = call.q.shape[:-1]
        out, stats = (_wide_zeros(call.q, (*rows, size)) for size in (call.v.shape[-1], 2))
        stats[..., 0] = torch.finfo(stats.dtype).min
        for turn, blocks in _arrivals(ranks, call, schedule.rounds):
            for keys, (k, v) in zip(turn.incoming, blocks, strict=True):
                for queries in schedule.readers(keys):
                    found = block_results(block_call(call, queries, keys, k, v), backend)
                    add_block(queries.of(out), queries.of(stats), *found)
        out = out.to(call.q.dtype)
        ctx.save_for_backward(out, stats, *tensors)
        ctx.plan = ranks, schedule, call[len(tensors) :], backend
        return out, stats[..., :1] + stats[..., 1:].log()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        (ranks, schedule, options, backend), (out, stats, *tensors) = ctx.plan, ctx.saved_tensors
        call, wanted = AttentionCall(*tensors, *options), (True, True, True, *ctx.needs_input_grad[-2:])
        sums: list[Any] = [
            _wide_zeros(x, x.shape) if needed else None for x, needed in zip(tensors, wanted, strict=True)
        ]
        d_q, d_k, d_v, d_bias, d_scales = sums
        optional = tuple(name for name, target in (("bias", d_bias), ("scales", d_scales)) if target is not None)

        def take_home(spans: Sequence[Span], transfer: _Transfer) -> None:
            for span, gradients in zip(spans, transfer.wait(), strict=True):
                for total, gradient in zip((d_k, d_v), gradients, strict=True):
                    span.of(total).add_(gradient)

        returning: tuple[Sequence[Span], _Transfer] = (), _Transfer([], [], [])
        for turn, blocks in _arrivals(ranks, call, schedule.rounds):
            parcel = []
            for keys, (k, v) in zip(turn.incoming, blocks, strict=True):
                shares = [_wide_zeros(x, x.shape) for x in (k, v)]
                for queries in schedule.readers(keys):
                    saved = [queries.of(x) for x in (out, stats, d_out, d_lse)]
                    gradients = block_gradients(block_call(call, queries, keys, k, v), backend, saved, optional)
                    targets = queries.of(d_q), *shares, pairs_of(d_bias, queries, keys), d_scales
                    for name, target in zip(call._fields, targets, strict=False):
                        if target is not None:
                            target.add_(gradients[name])
                parcel += [share.to(k.dtype) for share in shares]
            take_home(*returning)
            returning = turn.outgoing, _start(ranks, call, parcel, turn.source, turn.outgoing, turn.target)
        take_home(*returning)
        return *[None] * 4, *(
            None if total is None else total.to(x.dtype) for total, x in zip(sums, tensors, strict=True)
        )


def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, group: Group = None, split: str = "contiguous", **attention_options: Any
) -> Any:
    """`heedful.attention` for this rank's queries, over every rank's keys.

    Args:
        q, k, v: this rank's slices, of any lengths.
        group: a process group, or one dimension of a DeviceMesh. The default is all ranks.
        split: "contiguous", or "zigzag", which gives the ranks equal work under causality; see `split_sequence`.
        attention_options: `key_mask` is sliced as k is. `mask` and `bias` have this rank's queries, and the whole
            sequence's keys in order. Positions, and so `q_offset`, windows and dropout, are the whole sequence's.
    """
    ranks = ranks_of(group)
    sliced = sliced_call(ranks, "ring_attention", (q, k, v), attention_options, split, SPLITS)
    call, sinks = sliced.call._replace(sinks=None, heads_last=False), sliced.call.sinks
    tensors = call.q, call.k, call.v, call.bias, call.scales
    out, lse = _Ring.apply(ranks, Schedule(ranks, sliced, split), call, sliced.backend, *tensors)
    if sinks is not None:  # a key whose value is zero
        out, lse = merge_attention([out, out.new_zeros(()).expand_as(out)], [lse[..., 0], sinks.expand_as(lse)[..., 0]])
        lse = lse[..., None]
    return as_asked(sliced, out, lse)
