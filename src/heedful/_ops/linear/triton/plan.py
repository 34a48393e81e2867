"""The host's side of linear attention: results, jobs and launches, and adding up the parts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from heedful._core.operation import Wanted
from heedful._core.strides import ceil_div
from heedful._frameworks.torch import arrays
from heedful._gpu import devices
from heedful._gpu.launch import Tiling, launch
from heedful._gpu.operands import LEAST_TILE, allocate, columns_of, operand
from heedful._ops.linear.gradients import anchor_count, anchor_spacing, decay_gradient, state_gradients
from heedful._ops.linear.spec import FEATURE_MAPS, LinearCall, LinearOutputs
from heedful._ops.linear.triton.job import KEYS, QUERIES, LinearJob, StoredState
from heedful._ops.linear.triton.outputs import linear_merge
from heedful._ops.linear.triton.pieces import linear_scan, piece_length
from heedful._ops.linear.triton.samples import sample_like
from heedful._ops.linear.triton.step import linear_step
from heedful._ops.linear.triton.sweep import linear_sum_piece, linear_sweep

_WIDEST_DIM, _WIDEST_VALUES = 128, 64
# A program's own lanes are features, and it meets a chunk of tokens. Larger tilings than these spill.
_PLAIN_FORWARD = {
    devices.BLACKWELL: Tiling(64, 64, 8, 1),
    devices.HOPPER: Tiling(64, 64, 4, 1),
    devices.AMPERE: Tiling(32, 64, 4, 1),
    devices.ROCM: Tiling(32, 64, 4, 1),
}
_PLAIN_BACKWARD, _SMALL, _STEP = Tiling(32, 32, 4, 1), Tiling(32, 16, 4, 1), Tiling(64, 1, 8, 1)


def _tiling(call: LinearCall, is_backward: bool) -> Tiling:
    if call.q.dtype != torch.bfloat16 or call.log_decay is not None or call.q.shape[-1] > 64:
        return _SMALL
    if is_backward or (call.feature_map == "relu" and call.projection is not None):  # that has a second projection
        return _PLAIN_BACKWARD
    return _PLAIN_FORWARD[devices.describe(call.q.device).family]


def _job(call: LinearCall, tiling: Tiling) -> LinearJob:
    *batch, heads, q_length, dim = call.q.shape
    kv_heads, k_length, value_dim = call.v.shape[-3:]
    tensors = {name: getattr(call, name) for name in ("q", "k", "v", "log_decay", "key_mask", "projection")}
    if call.projection is not None and tiling is not _STEP:
        rounded = tensors["projection"] = call.projection.to(call.q.dtype)
        if call.feature_map == "relu" and rounded.dtype != call.projection.dtype:
            tensors["projection_rest"] = (call.projection - rounded).to(call.q.dtype)
    return LinearJob(
        **{name: operand(tensor, batch) for name, tensor in tensors.items()},
        heads=heads,
        q_length=q_length,
        k_length=k_length,
        projection_scale=dim**-0.25,
        norm_scale=dim**-0.5,
        log_features=math.log(call.features),
        group=tl.constexpr(heads // kv_heads),
        dim=columns_of(dim, _WIDEST_DIM),
        value_dim=columns_of(value_dim, _WIDEST_VALUES),
        features=columns_of(call.features, tiling.own),
        feature_map=tl.constexpr(FEATURE_MAPS.index(call.feature_map)),
        causal=tl.constexpr(call.causal),
        normalize=tl.constexpr(call.normalize),
        chunk=tl.constexpr(tiling.other),
        precision=tl.constexpr(devices.precision(devices.describe(call.q.device), call.q.dtype)),
        first_state=_stored(call, (call.values, call.feature_sums, call.feature_max)),
    )


def _operands(call: LinearCall, **tensors: Tensor | None) -> dict[str, Any]:
    return {name: operand(tensor, call.q.shape[:-3]) for name, tensor in tensors.items()}


def _stored(call: LinearCall, parts: Sequence[Tensor | None]) -> StoredState:
    return StoredState(*(None if part is None else operand(part.mT, call.q.shape[:-3]) for part in parts))


def _new_state(call: LinearCall, wanted: bool, slots: int = 1) -> list[Any]:
    shapes = call.state_shapes if wanted else (None,) * 3
    return [shape and allocate(call.q, (*shape[:-1], shape[-1] * slots)) for shape in shapes]


def _heads_and_values(job: LinearJob) -> int:
    return math.prod(job.q.pointer.shape[:-2]) * job.value_dim.parts.value


def _piece_length(call: LinearCall, tiling: Tiling) -> int | None:
    parts = columns_of(call.features, tiling.own).parts.value * columns_of(call.v.shape[-1], _WIDEST_VALUES).parts.value
    length, processors = max(call.q.shape[-2], call.k.shape[-2]), devices.describe(call.q.device).processors
    return piece_length(length, math.prod(call.q.shape[:-2]) * parts, processors)


def checked_sample(call: LinearCall, infers: bool) -> LinearCall:
    return sample_like(call, any(_piece_length(call, _tiling(call, is_backward)) for is_backward in (False, True)))


def _sweep(call: LinearCall, job: LinearJob, tiling: Tiling) -> None:
    programs = _heads_and_values(job) * job.features.parts.value
    if length := _piece_length(call, tiling):
        pieces = ceil_div(max(job.q_length, job.k_length), length)
        decays = None if call.log_decay is None else allocate(call.q, (*call.q.shape[:-2], pieces, 1))
        sums, starts = (_stored(call, _new_state(call, True, slots)) for slots in (pieces, pieces + 1))
        job = job._replace(pieces=pieces, piece_length=length, piece_sums=sums, starts=starts)
        job, programs = job._replace(**_operands(call, piece_decays=decays)), programs * pieces
        summing = job._replace(causal=tl.constexpr(False), spacing=None, first_state=StoredState())
        launch(linear_sum_piece, summing, programs, tiling)
        scan = job._replace(features=columns_of(call.features, LEAST_TILE))  # narrow parts, since it is serial
        launch(linear_scan, scan, _heads_and_values(job) * scan.features.parts.value, tiling)
    launch(linear_sweep, job, programs, tiling)


def forward(call: LinearCall, wanted: Wanted) -> dict[str, Any]:
    (*batch, heads, length, _), value_dim, q = call.q.shape, call.v.shape[-1], call.q
    out = allocate(q, (*batch, heads, length, value_dim), q.dtype, call.heads_last)
    lse = allocate(q, (*batch, heads, length, 1)) if "lse" in wanted else None
    stats = allocate(q, (*batch, heads, length, 2)) if "stats" in wanted else None
    # The backward pass must recompute the very same features, and the step kernel rounds otherwise.
    tiling = _STEP if call.causal and length == 1 and stats is None else _tiling(call, is_backward=False)
    state = _new_state(call, call.with_state)
    job = _job(call, tiling)._replace(**_operands(call, out=out, lse=lse, stats=stats), last_state=_stored(call, state))
    parts, programs = job.features.parts.value, _heads_and_values(job)
    if tiling is _STEP:
        launch(linear_step, job, programs, tiling)
    elif parts == 1:
        _sweep(call, job, tiling)
    else:
        sums, partial_stats = (allocate(q, (*batch, heads * parts, length, size)) for size in (value_dim, 2))
        job = job._replace(**_operands(call, partial_sums=sums, partial_stats=partial_stats))
        _sweep(call, job, tiling)
        launch(linear_merge, job, programs * ceil_div(length, tiling.other), tiling._replace(warps=8))
    return LinearOutputs._make((out, lse, *state, stats))._asdict()


def _terms(call: LinearCall, out: Tensor, stats: Tensor, d_out: Tensor, d_lse: Tensor | None) -> Tensor:
    """The job's. FAVOR+ normalises its weights by the offset, and the other maps leave theirs as they are."""
    offset, total = stats.split(1, -1)
    ones, d_lse = torch.ones_like(total), torch.zeros_like(total) if d_lse is None else d_lse
    extra = d_lse - (d_out.float() * out).sum(-1, keepdim=True) if call.normalize else d_lse
    if call.feature_map != "favor":
        inverse = torch.where(total == 0, 0.0, 1 / total)
        return torch.cat([offset, ones, inverse if call.normalize else ones, extra * inverse, d_lse], -1)
    gain = ones
    if not call.normalize:
        log_factor = call.q.float().square().sum(-1, keepdim=True) * (-0.5 * call.q.shape[-1] ** -0.5)
        gain = (log_factor - offset + (total / call.features).log()).exp()
    return torch.cat([offset, -total.log(), gain, extra, d_lse], -1)


class _Gradient:
    """Of q, k or v. Each query head, and each part that adds to it, writes a copy of its own."""

    def __init__(self, call: LinearCall, source: Tensor, parts: int) -> None:
        self._result = allocate(source, source.shape, source.dtype, call.heads_last)
        shape = *source.shape[:-3], call.q.shape[-3] * parts, *source.shape[-2:]
        self.copies = self._result if shape == source.shape else allocate(source, shape)

    def summed(self) -> Tensor:
        if self.copies is not self._result:
            heads = self._result.shape[-3]
            self._result.copy_(self.copies.unflatten(-3, (heads, self.copies.shape[-3] // heads)).sum(-3))
        return self._result


def backward(call: LinearCall, saved: Mapping[str, Any], wanted: Wanted) -> dict[str, Any]:
    tiling, d_end = _tiling(call, is_backward=True), [saved.get("d_new_values"), saved.get("d_new_feature_sums")]
    terms = _terms(call, saved["out"], saved["stats"], saved["d_out"], saved.get("d_lse"))
    job = _job(call, tiling)._replace(**_operands(call, d_out=saved["d_out"], terms=terms))
    feature_parts, value_parts, rows = job.features.parts.value, job.value_dim.parts.value, call.q.shape[:-1]
    row_parts = value_parts * (1 if call.projection is None else feature_parts)
    shares: list[Any] = [None] * 3  # the queries', the keys' and the anchors'
    if "log_decay" in wanted:
        spacing = anchor_spacing(rows[-1])
        counts = rows[-1], rows[-1], anchor_count(rows[-1])
        shares = [allocate(call.q, (*rows[:-1], count, feature_parts * value_parts)) for count in counts]
        job = job._replace(spacing=spacing, checkpoints=_stored(call, _new_state(call, True, counts[2])))

    gradient = _Gradient(call, call.q, row_parts)
    results = _operands(call, d_rows=gradient.copies, shares=shares[0])
    _sweep(call, job._replace(sweep=QUERIES, **results), tiling)
    d_q, d_state = gradient.summed(), _new_state(call, call.values is not None)

    gradient, d_v = _Gradient(call, call.k, row_parts), _Gradient(call, call.v, feature_parts)
    results = _operands(call, d_rows=gradient.copies, out=d_v.copies, shares=shares[1], anchors=shares[2])
    results |= {"first_state": StoredState(), "last_state": _stored(call, d_state)}
    if call.with_state and any(part is not None for part in d_end):
        shapes = zip(d_end, call.state_shapes, strict=False)
        d_end = [allocate(call.q, shape or (), fill=0) if part is None else part for part, shape in shapes]
        # The returned sums were divided by exp(feature_max), so their gradient must be too.
        results["first_state"] = _stored(
            call, [*d_end, -saved["new_feature_max"] if call.feature_map == "favor" else None]
        )
    _sweep(call, job._replace(sweep=KEYS, **results), tiling)
    gradients = {"q": d_q, "k": gradient.summed(), "v": d_v.summed(), **state_gradients(arrays, call, d_state, wanted)}
    if "log_decay" in wanted:
        gradients["log_decay"] = decay_gradient(arrays, call, *(x.sum(-1, keepdim=True) for x in shares))
    return gradients
