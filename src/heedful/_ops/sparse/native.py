"""Attention over chosen keys on PyTorch's other devices: the formula, for some queries at a time."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from heedful._core.operation import Native, Wanted
from heedful._frameworks.torch import arrays
from heedful._ops.attention.reference import widen
from heedful._ops.sparse import reference
from heedful._ops.sparse.spec import SparseCall


def _refusal(call: SparseCall, wanted: Wanted) -> str | None:
    return "a checkpoint cannot be transformed" if arrays.under_transform() or arrays.under_forward_mode() else None


def _piece(call: SparseCall, q: Tensor, k: Tensor, v: Tensor, indices: Tensor) -> tuple[Tensor, ...]:
    return reference.attend(arrays, call._replace(q=q, k=k, v=v, indices=indices))[:2]


def _run(call: SparseCall, wanted: Wanted, may_warn: bool) -> tuple[Tensor, ...]:
    most, k, v = reference.queries_per_piece(call), widen(arrays, call.k), widen(arrays, call.v)
    pieces = [
        checkpoint(_piece, call, q, k, v, indices, use_reentrant=False, preserve_rng_state=False)
        for q, indices in zip(call.q.split(most, -2), call.indices.split(most, -2), strict=True)
    ]
    return tuple(torch.cat(parts, -2) for parts in zip(*pieces, strict=True))


IN_PIECES = Native(_refusal, _run)
