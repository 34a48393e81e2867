"""Launching any number of bound layers together on the CPU kernels."""

import array
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from heedful._core.checks import broadcasts_to
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.programs import Image, Launch
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.memory import TENSORS
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._models.binding import DTYPES, BoundLayer
from heedful._models.packing import Context, Places, all_places
from heedful._ops.transformer.cpu.attending import Cached
from heedful._ops.transformer.cpu.plan import Division, rounded_up
from heedful._ops.transformer.cpu.scratch import Batch
from heedful._ops.transformer.cpu.stack import Attending, stack_image

if TYPE_CHECKING:
    from heedful._models.caches import Slot


def takes(layer: BoundLayer, x: Tensor, context: Context) -> bool:
    """Whether the call's own tensors fit."""
    (batch, length, dim), sizes, rotary = x.shape, layer.kind.spec.sizes, context.rotary
    keys = length + (context.past.rows if context.past else 0)
    given: list[tuple[Tensor | None, tuple[int, ...]]] = [(context.bias, (batch, sizes.heads, length, keys))]
    given += [(table, (batch, length, rotary[0].shape[-1])) for table in rotary] if rotary else []
    if encoded := context.encoded:
        keys = encoded.states.shape[1]
        given += (
            (encoded.bias, (batch, sizes.heads, length, keys)),
            (encoded.states, (batch, keys, encoded.states.shape[2])),
        )
    tensors = [tensor for tensor, _ in given if tensor is not None]
    if not all(is_cpu_memory(tensor) and tensor.dtype in DTYPES for tensor in tensors):
        return False
    if not all(tensor is None or broadcasts_to(tensor.shape, shape) for tensor, shape in given):
        return False
    if torch.is_grad_enabled() and any(each.requires_grad for each in (x, *layer.weights, *tensors)):
        return False
    is_one_dtype = rotary is None or rotary[0].dtype == rotary[1].dtype
    return x.is_cpu and x.dtype == layer.dtype and dim == sizes.dim and is_one_dtype


class FusedCall(NamedTuple):
    layer: BoundLayer
    product: str
    context: Context
    is_few: bool = False
    cache: "Slot | None" = None
    cross: "Slot | None" = None
    attend: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # the context's, for this layer

    def joins(self, other: "FusedCall") -> bool:
        """Whether the two can be in one launch."""
        mine, theirs = ((x.product, x.is_few, x.context.past is None, x.context.attend is None) for x in (self, other))
        stacks = self.layer.kind.spec.stacks_with(other.layer.kind.spec)
        return stacks and mine == theirs and self.context.packing.is_like(other.context.packing)


def _broadcasting(tensor: Tensor | None, rank: int) -> list[int]:
    """Its address and strides, as if it had this many axes and were expanded."""
    if tensor is None:
        return []
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [tensor.data_ptr(), *[0] * (rank - len(strides)), *strides]


def _dtype_name(tensor: Tensor | None) -> str | None:
    return None if tensor is None else arrays.dtype_name(tensor)


class _Told:
    """What a call tells its attention: as the plan sees it, and as words of the frame. Layers mostly share it."""

    def __init__(self, call: FusedCall, length: int) -> None:
        (_, window, bias, rotary, past, encoded, _), self._kept = call.context, list[Any]()
        self.before = [word for table in rotary or () for word in _broadcasting(table, 3)]
        cache = cross = None
        has_states, self.after_cache = bool(call.cache and call.layer.kind.spec.recurrent), list[int]()
        if call.cache and past and not has_states:
            cache, self.after_cache = self._cached(call.cache, length, past.key_mask, bias)
            bias = None
        if call.cross and encoded:
            cross, self.after_cross = self._cached(call.cross, 0, encoded.key_mask, encoded.bias)
        self.before += _broadcasting(bias, 4)
        tables, rotary_dim = (arrays.dtype_name(rotary[0]), rotary[0].shape[-1]) if rotary else (None, 0)
        self.attending = Attending(window, tables, rotary_dim, _dtype_name(bias), cache, cross, has_states)

    def _cached(self, slot: "Slot", new: int, mask: Tensor | None, bias: Tensor | None) -> tuple[Cached, list[int]]:
        rows = array.array("q", (slot.start, slot.end + new, slot.end))
        self._kept.append(rows)
        words = [rows.buffer_info()[0], 1, *_broadcasting(mask if mask is None else mask[:, None, None], 4)]
        rough_length = 1 << (slot.end + new - slot.start).bit_length()
        return Cached(rough_length, mask is not None, _dtype_name(bias)), words + _broadcasting(bias, 4)


def _is_attention(kernel: Kernel) -> bool:
    return kernel.name.startswith(("attention", "single"))


def _stage_by_stage(image: Image, facts: Any) -> Iterator[Launch]:
    """For PyTorch's profiler, which sees only what Python tells it."""
    for index, kernel in enumerate(image.stage_kernels, 2):
        with arrays.labelled("attention", lambda: facts) if _is_attention(kernel) else arrays.labelled("linear"):
            yield Launch(index)


def _with_own_attention(
    image: Image, calls: Sequence[FusedCall], x: Tensor, scratch: dict[str, Tensor]
) -> Iterator[Launch]:
    """It stops before each layer's attention stage, and does that stage's work in its place."""
    stages = (index for index, kernel in enumerate(image.stage_kernels, 1) if _is_attention(kernel))
    head_dim = calls[0].layer.kind.spec.sizes.head_dim
    q, k, v = (scratch[name][:, : x.shape[1]].unflatten(2, (-1, head_dim)) for name in ("queries", "keys", "values"))
    for call, stage in zip(calls, stages, strict=False):
        assert call.attend is not None
        yield Launch(stage)
        q.copy_(call.attend(q.to(x.dtype), k.to(x.dtype), v.to(x.dtype)))
        yield Launch(stage + 1, turns=range(0))
        if call.cross:
            next(stages)
    yield Launch(len(image.stage_kernels) + 1)


def _launched_as(image: Image, launches: Iterator[Launch]) -> Image:
    changed: Any = copy.copy(image)
    changed.launches = launches
    return changed


def run_fused(calls: Sequence[FusedCall], x: Tensor, out: Tensor) -> Tensor:
    """x and out are padded, (batch, length, dim)."""
    (samples, length, _), first, dtype = x.shape, calls[0], arrays.dtype_name(x)
    packing = first.context.packing
    places = packing.places
    if first.cache:  # attention then has the cache's mask
        is_masked = places.key_mask is not None and any(call.layer.kind.spec.recurrent for call in calls)
        places = Places(places.tokens, all_places(samples, length).bounds, places.key_mask if is_masked else None)
    frame = [packing.tokens, *TENSORS.place_of(x), *TENSORS.place_of(out)]
    for given in places:
        frame += () if given is None else TENSORS.place_of(given)
    shared: dict[Any, _Told] = {}
    attending = []
    for call in calls:
        layer, _, context, _, cache, cross, _ = call
        key = id(context), cache and cache[1:3], cross and cross.end
        told = shared.get(key) or shared.setdefault(key, _Told(call, length))
        frame += layer.frame
        frame += told.before
        if cache:
            frame += cache.frame
            frame += told.after_cache
        if cross:
            frame += cross.frame
            frame += told.after_cross
        attending.append(told.attending)
    rounded = int if first.is_few else rounded_up
    image = stack_image(
        tuple([call.layer.kind for call in calls]),
        tuple(attending),
        Batch(dtype, samples, rounded(length), places.key_mask is not None),
        Division(rounded(packing.tokens), TENSORS.threads(), first.product, first.is_few),
    )
    scratch: dict[str, Tensor] = {}
    if first.attend:
        image = _launched_as(image, _with_own_attention(image, calls, x, scratch))
    elif private.is_profiling():
        sizes, keys = first.layer.kind.spec.sizes, length + (first.cache.end - first.cache.start if first.cache else 0)
        facts = [(samples, sizes.heads, length, sizes.head_dim), keys, dtype, None]
        image = _launched_as(image, _stage_by_stage(image, facts))
    TENSORS.run_frame(image, frame, scratch)
    for call in calls:
        if call.cache and call.cache.advance:
            call.cache.advance(length)
    return out
