"""A decoding step that is like an earlier one skips its checks and its plan, which may take longer than its kernels.

It puts its own tensors and length into the earlier one's job. As in the CPU's bind cache, the key has all else that the
checks and the plan depend on.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._core.qkv import LONGEST_SEQUENCE
from heedful._frameworks import framework_of
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.storage import holds_its_values
from heedful._gpu import launch
from heedful._gpu.operands import Operand
from heedful._gpu.variants import layout_of
from heedful._ops.attention.operation import EXACT
from heedful._ops.attention.options import dense_call
from heedful._ops.attention.triton import plan, tilings
from heedful._ops.attention.triton.decode import attention_merge
from heedful._ops.attention.triton.forward import attention_forward
from heedful._ops.attention.triton.job import AttentionJob
from heedful._ops.dispatch import choose

# The keywords that a step may have: with a scalar or a tuple of them; and as None, or for `key_mask`, a tensor.
_TAKES = frozenset({"causal", "window", "scale", "softcap", "dropout", "layout", "backend"})
_TAKES_NONE = _TAKES | {"key_mask", "sinks", "q_offset", "mask", "bias", "alibi", "seed"}
_SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})
_INPUTS = "q", "k", "v", "key_mask"
_RESULTS = "out", "partial_sums", "partial_stats"
_PLACES = {name: place for place, name in enumerate(AttentionJob._fields)}
_MOST_STEPS = 1024


class _Result(NamedTuple):
    place: int  # in the job
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    layout: tuple[Any, ...]  # the operand's fields after its pointer


class _Step(NamedTuple):
    job: tuple[Any, ...]  # without its tensors
    results: tuple[_Result, ...]  # `out` first, in the user's order of axes
    launches: tuple[tuple[Any, int], ...]  # each compiled kernel, and its programs


_steps: dict[Hashable, _Step | None] = {}


def _options_key(options: dict[str, Any]) -> list[Any] | None:
    key: list[Any] = []
    for name, value in options.items():
        kind = type(value)
        if name == "key_mask" or (value is None and name in _TAKES_NONE):
            key.append(name)
        elif name in _TAKES and kind in _SCALAR_TYPES:
            key += name, kind, value  # with their types, since 1 == True
        elif name in _TAKES and kind is tuple and _SCALAR_TYPES.issuperset(map(type, value)):
            key += name, value, *map(type, value)
        else:
            return None
    return key


def _rows(tensor: Tensor, shape: torch.Size, heads_last: bool) -> Operand:
    """`operand`, for four axes in the user's order."""
    sample, outer, inner, column = tensor.stride()
    outer, inner = outer * (shape[1] != 1), inner * (shape[2] != 1)
    head, row = (inner, outer) if heads_last else (outer, inner)
    return Operand(tensor, sample * (shape[0] != 1), (), head, row, column * (shape[3] != 1))


def _is_inferred_from(tensor: Any, axes: int) -> bool:
    return holds_its_values(tensor) and tensor.ndim == axes and not (tensor.requires_grad and torch.is_grad_enabled())


def attend_as_before(arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
    """`attention`'s output, or None if this call must take the ordinary way."""
    (q, k, v), key_mask, key = arguments, options.get("key_mask"), _options_key(options)
    if key is None or private.is_any_autocast_enabled() or private.has_dual_level() or not arrays.is_plain_eager():
        return None
    if not (_is_inferred_from(q, 4) and _is_inferred_from(k, 4) and _is_inferred_from(v, 4)):
        return None
    heads_last, device, q_shape, k_shape, v_shape = options.get("layout") == "blhd", q.device, q.shape, k.shape, v.shape
    length_axis, head_axis = (1, 2) if heads_last else (2, 1)
    keys = k_shape[length_axis]
    if not (
        tilings.has_few_rows(q_shape[length_axis], 1) and 1 < keys <= LONGEST_SEQUENCE and v_shape[length_axis] == keys
    ):
        return None
    operands = [_rows(q, q_shape, heads_last), _rows(k, k_shape, heads_last), _rows(v, v_shape, heads_last)]
    if key_mask is not None:
        if not (_is_inferred_from(key_mask, 2) and key_mask.shape == (q_shape[0], keys) and key_mask.device == device):
            return None
        sample, column = key_mask.stride()
        operands.append(Operand(key_mask, sample * (q_shape[0] != 1), (), 0, 0, column))
    key += device, k.device, v.device, q_shape, plan.most_splits(keys), *map(layout_of, _INPUTS, operands)
    key += k_shape[0], k_shape[head_axis], k_shape[3], v_shape[0], v_shape[head_axis], v_shape[3]
    step: Any = _steps.get(tuple(key), False)
    if step is False:
        step = _bind(tuple(key), arguments, options, operands)
    return None if step is None else _run(step, operands, keys)


def _run(step: _Step, operands: list[Operand], keys: int) -> Tensor:
    job, q = [*step.job], operands[0].pointer
    job[_PLACES["k_length"]] = keys
    for name, array in zip(_INPUTS, operands, strict=False):
        job[_PLACES[name]] = array
    for place, shape, strides, dtype, layout in step.results:
        job[place] = Operand(q.new_empty_strided(shape, strides, dtype=dtype), *layout)
    launch.launch_again(step.launches, AttentionJob._make(job), q.device)
    return job[_PLACES["out"]].pointer


def _bind(key: Hashable, arguments: tuple[Any, ...], options: dict[str, Any], operands: list[Operand]) -> _Step | None:
    """A step whose kernels have not yet served a call the ordinary way is not remembered."""
    if len(_steps) >= _MOST_STEPS:
        _steps.clear()
    job = _job_for(arguments, options)
    # The checks may have converted or broadcast a tensor.
    if job is None or not all(_is_same(getattr(job, name), x) for name, x in zip(_INPUTS, operands, strict=False)):
        _steps[key] = None
        return None
    tiling, programs = plan.tilings_of(job, tilings.DECODE)[0], plan.programs_of(job)
    splits = job.splits or 1
    wanted = [(attention_forward, programs * splits)] + [(attention_merge, programs)] * (splits > 1)
    launches = tuple((launch.proven(function, job, tiling), count) for function, count in wanted)
    if any(compiled is None or count > launch.MOST_PROGRAMS for compiled, count in launches):
        return None
    results = []
    for name in _RESULTS:
        tensor, *layout = getattr(job, name)
        tensor = tensor.swapaxes(1, 2) if name == "out" and options.get("layout") == "blhd" else tensor
        results.append(_Result(_PLACES[name], tuple(tensor.shape), tensor.stride(), tensor.dtype, tuple(layout)))
    no_tensors: dict[str, Any] = dict.fromkeys(_INPUTS + _RESULTS)
    _steps[key] = _Step(job._replace(**no_tensors), tuple(results), launches)
    return _steps[key]


def _is_same(checked: Operand, given: Operand) -> bool:
    tensors = checked.pointer, given.pointer
    return checked[1:] == given[1:] and len({(x.dtype, x.data_ptr()) for x in tensors}) == 1


def _job_for(arguments: tuple[Any, ...], options: dict[str, Any]) -> AttentionJob | None:
    """None unless the decoding kernel serves this call, in half precision and without dropout."""
    framework, keywords = framework_of(arguments[0]), dict(options)
    backend = keywords.pop("backend", None)
    call = dense_call(framework, *arguments, **keywords)
    if call.dropout or call.q.dtype.itemsize != 2 or not call.q.numel():
        return None
    if choose(framework, EXACT, call, (), backend) != "triton":
        return None
    job = plan.with_tensors(plan.job_for(call), **plan.forward_results(call, ()))
    if not tilings.has_few_rows(job.q_length * job.group.value, 1):
        return None
    return plan.forward_job(job, job.k_length, True, plan.tilings_of(job, tilings.DECODE)[0])
