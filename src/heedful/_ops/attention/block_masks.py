"""Making a block mask, and bringing one, ours or PyTorch's, into a call."""

import math
import numbers
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from heedful._core.arrays import Array, Arrays, indices
from heedful._core.checks import check_array, check_sizes, type_name, with_rank
from heedful._core.functions.block_mask import BLOCK, BlockMask, Origin
from heedful._core.functions.language import INDICES, Function, in_single_precision, without_checks
from heedful._core.functions.recorder import Recorder, UnsupportedFunction, Value
from heedful._core.qkv import LONGEST_SEQUENCE
from heedful._core.strides import ceil_div
from heedful._frameworks import Framework, front_end
from heedful._frameworks import numpy as numpy_front
from heedful._ops.attention.functions import index_sizes, record, with_function
from heedful._ops.attention.mask_functions import mask_function, new_ticket, up_to_date, watch, zero_indices
from heedful._ops.attention.snapshots import snapshot_of
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.attention.summaries import Sizes, summarize

_ON_DEVICES: weakref.WeakKeyDictionary[BlockMask, dict[Any, list[Array]]] = weakref.WeakKeyDictionary()


def _frameworks_to_try(device: Any) -> list[str]:
    imported = [name for name in ("torch", "jax") if sys.modules.get(name) is not None]
    if device is None:
        return imported if "torch" in imported else ["numpy", *imported]
    owner = "jax" if type(device).__module__.startswith("jax") else "torch"
    if owner not in imported:
        raise TypeError(f"device must be one of PyTorch's or JAX's, got {device!r}; NumPy needs none")
    return [owner]


def _record_in_any(names: list[str], mask_mod: Any, device: Any, zeros: list[str]) -> tuple[Arrays, Recorder, Value]:
    """No array tells which framework it is written in, so each is tried."""
    errors = []
    for name in names:
        arrays = front_end(name)
        try:
            return arrays, *record(arrays, "mask_mod", mask_mod, device, zeros)
        except Exception as error:
            errors.append(error)
    for each in errors:  # a framework that it is not written in never gets as far as a refusal of its own
        if type(each) is UnsupportedFunction:
            raise each
    raise errors[0] from errors[-1] if len(errors) > 1 else errors[0].__cause__


def _recorded(mask_mod: Any, device: Any, sizes: Sizes) -> tuple[Arrays, Function, Origin]:
    """One that captures no framework's arrays is kept in NumPy's, and serves them all."""
    names, zeros = _frameworks_to_try(device), zero_indices(sizes)
    arrays, recorder, result = _record_in_any(names, mask_mod, device, zeros)
    holder, captured = arrays, recorder.first_captured()
    if device is None and captured is None and not arrays.is_compiling():
        holder = numpy_front
        if recorder.uses_numpy and arrays.NAME == "torch":
            arrays, recorder, result = _record_in_any(["numpy", "torch"], mask_mod, device, zeros)
        if "jax" in names:
            front_end("jax")  # which lets a jitted function take the mask
    elif arrays.NAME == "torch":
        device = arrays.xp.zeros(
            (), device=captured.device if device is None and captured is not None else device
        ).device
    snapshot, ticket = (None, None) if arrays.is_compiling() else (snapshot_of(mask_mod), new_ticket())
    origin = Origin(mask_mod, arrays.NAME, device, recorder.python_numbers(), snapshot, ticket)
    return holder, mask_function(holder, recorder, result, device, dict(zip(INDICES, sizes, strict=True))), origin


def block_mask(
    mask_mod: Callable[..., Any],
    batch: int | None,
    heads: int | None,
    q_length: int,
    k_length: int,
    *,
    device: Any = None,
) -> BlockMask:
    """A mask for `attention` from a function, in a few bytes for each 128 x 128 pairs.

    Args:
        mask_mod: (b, h, i, j) -> bool, True to keep the pair: scalar code in PyTorch's, JAX's or NumPy's operations,
            which may index arrays that it captures. If those change, a call with the mask raises.
        batch, heads: how many there are, with the batch flattened; or None if the mask is the same for all.
        q_length, k_length: of the calls that it is for.
        device: where to keep it. The default is that of the arrays that the function captures, or else the CPU.
    """
    check_sizes(batch=batch, heads=heads)
    for name, length in ("q_length", q_length), ("k_length", k_length):
        if isinstance(length, bool) or not isinstance(length, numbers.Integral):
            raise TypeError(f"{name} must be an integer, got {type_name(length)}")
        if not 0 <= int(length) <= LONGEST_SEQUENCE:
            raise ValueError(f"{name} must be from 0 to {LONGEST_SEQUENCE}, got {length}")
    sizes = int(batch or 1), int(heads or 1), int(q_length), int(k_length)
    arrays, function, origin = _recorded(mask_mod, device, sizes)
    blocks = summarize(arrays, function, sizes, (BLOCK, BLOCK))
    if arrays.NAME == "jax" and device is not None:
        blocks = sys.modules["jax"].device_put(blocks, device)
    text, floats, integers = function
    mask = BlockMask(blocks, floats, integers, text, (BLOCK, BLOCK), sizes[2], sizes[3], origin)
    if origin.ticket is not None and "torch" in _frameworks_to_try(device):
        watch(mask, int(origin.ticket))
    return mask


def _from_pytorch(arrays: Framework, mask: Any, call: AttentionCall) -> BlockMask:
    """As in FlexAttention, its function is read at each call."""
    q = call.q
    xp, device, (height, width), (queries, keys) = arrays.xp, arrays.device_of(q), mask.BLOCK_SIZE, mask.seq_lengths
    rows, columns = ceil_div(queries, height), ceil_div(keys, width)

    def listed(counts: Array, lists: Array) -> Array:
        counts, lists = with_rank(check_array(arrays, "mask", counts, q), 3)[..., None], with_rank(lists, 4)
        if lists.shape[-2] < rows:
            raise ValueError(f"mask must list {rows} rows of blocks for its {queries} queries, got {lists.shape[-2]}")
        is_listed = (indices(arrays, lists.shape[-1], q) < counts) & (lists >= 0) & (lists < columns)
        flags = xp.zeros((*is_listed.shape[:-1], columns + 1), dtype=xp.bool, device=device)
        return flags.scatter(-1, xp.where(is_listed, lists.long(), columns), True)[..., :rows, :columns]

    partial = listed(mask.kv_num_blocks, mask.kv_indices)
    has_full = mask.full_kv_num_blocks is not None
    full = listed(mask.full_kv_num_blocks, mask.full_kv_indices) if has_full else xp.zeros_like(partial)
    blocks = xp.stack(xp.broadcast_arrays(partial | full, full), axis=-1).flatten(-2)
    recorder, result = record(arrays, "mask_mod", mask.mask_mod, device)
    text, floats, integers = mask_function(arrays, recorder, result, device, index_sizes(call))
    return BlockMask(blocks, floats, integers, text, (height, width), queries, keys)


def _beside(arrays: Any, mask: BlockMask, q: Array) -> list[Array]:
    """Its arrays, in q's framework and on q's device."""
    parts = mask._blocks, mask._floats, mask._integers
    if arrays.NAME == "torch" and not q.is_cpu and not arrays.is_traced() and isinstance(mask._blocks, np.ndarray):
        copies = _ON_DEVICES.setdefault(mask, {})  # each copy from the host would wait for the device
        if q.device not in copies:
            with sys.modules["torch"].inference_mode(False):  # a later call may train
                copies[q.device] = [arrays.from_numpy(x, q) for x in parts]
        return copies[q.device]
    return [arrays.from_numpy(x, q) if isinstance(x, np.ndarray) else check_array(arrays, "mask", x, q) for x in parts]


def is_block_mask(mask: Any) -> bool:
    return isinstance(mask, BlockMask) or hasattr(mask, "kv_num_blocks")


def with_block_mask(arrays: Framework, call: AttentionCall, mask: Any) -> AttentionCall:
    q, batch = call.q, tuple(call.q.shape[:-3])
    own, lengths = tuple(mask.shape[-2:]), (q.shape[-2], call.k.shape[-2])
    if own != lengths:
        raise ValueError(f"mask must be a block mask for (Lq, Lk) = {lengths}, got one for {own}; make one for these")
    if not isinstance(mask, BlockMask):
        if arrays.NAME != "torch":
            raise TypeError(f"mask must be for {arrays.KIND}, as q is, got PyTorch's BlockMask; use heedful.block_mask")
        mask = _from_pytorch(arrays, mask, call)
    samples, heads = mask.shape[:2]
    if samples not in (1, math.prod(batch)) or heads not in (1, q.shape[-3]):
        raise ValueError(
            f"mask must be a block mask for a batch of {math.prod(batch)} and {q.shape[-3]} heads, got one for "
            f"{samples} and {heads}; make one with these sizes, or with None where it is the same for all"
        )
    blocks, floats, integers = _beside(arrays, mask, q)
    blocks, function = up_to_date(arrays, mask, blocks, Function(mask._text, floats, integers))
    if arrays.NAME == "jax":  # the mask may be another framework's. JAX raises nothing, and may lack 64 bits
        text = without_checks(function.text)
        function = function._replace(text=text if arrays.has_int64() else in_single_precision(text))
    blocks = blocks.reshape((*(batch if samples > 1 else (1,) * len(batch)), *blocks.shape[1:]))
    call = call._replace(blocks=blocks, block_shape=mask._block_shape)
    return with_function(arrays, call, "mask", function)
