"""Small timings beside the model, for what a single run cannot tell."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from heedful._ops.attention import attention
from heedful._ops.linear import linear_attention
from heedful._ops.linear.spec import LinearCall
from heedful._tools.diagnose.profile.measurements import BreakEven, HalfPrecision
from heedful._tools.diagnose.profile.operators import Trace
from heedful._tools.diagnose.profile.subject import synchronise
from heedful._tools.diagnose.timing import crossing, interleaved

_OTHERS_LINEAR_MODULES = "FastAttention", "LinearAttention", "CausalLinearAttention"
_PROJECTION, _CAUSAL = map(LinearCall._fields.index, ("projection", "causal"))
_LONGEST_PROBE_SECONDS, _LONGEST = 1.0, 1 << 16


class LinearUse(NamedTuple):
    """A linear attention that a model ran, in a form that can be run at other lengths."""

    attend: Callable[[Tensor, Tensor, Tensor], Any]
    shape: tuple[int, ...]
    dtype: torch.dtype
    causal: bool


@contextlib.contextmanager
def watching_other_libraries(model: nn.Module, uses: list[LinearUse]) -> Iterator[None]:
    """Label the calls of their linear attention modules, which take q, k and v with heads first."""

    def watched(module: Any) -> Callable[..., Any]:
        def forward(*args: Any, **keywords: Any) -> Any:
            plain = type(module).forward.__get__(module)
            if len(args) != 3 or keywords or not all(isinstance(x, Tensor) and x.ndim == 4 for x in args):
                return plain(*args, **keywords)
            q, k, _ = args
            uses.append(LinearUse(plain, tuple(q.shape), q.dtype, bool(getattr(module, "causal", False))))
            facts = json.dumps([q.shape, k.shape[-2], str(q.dtype).removeprefix("torch."), None])
            with torch.profiler.record_function(f"heedful::linear:{type(module).__name__} {facts}"):
                return plain(*args)

        return forward

    modules = [
        module
        for module in model.modules()
        if type(module).__name__ in _OTHERS_LINEAR_MODULES
        and not type(module).__module__.startswith("heedful")
        and "forward" not in vars(module)
    ]
    for module in modules:
        module.forward = watched(module)
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def own_linear_uses(traced: Trace, device: torch.device) -> Iterator[LinearUse]:
    for operator in traced.operators:
        if operator.name in ("heedful::linear_attention", "heedful::triton_linear_attention"):
            q, projection, causal = operator.inputs[0], operator.inputs[_PROJECTION], operator.inputs[_CAUSAL]
            # The profiler does not record the map's name; those of one size cost much the same.
            attend = functools.partial(linear_attention, causal=causal)
            if projection:
                rows = torch.randn(projection.shape[-2:], device=device)
                attend = functools.partial(attend, feature_map="favor", projection=rows)
            yield LinearUse(attend, q.shape, q.dtype, causal)


def _seconds(runs: dict[str, Callable[[], Any]], device: torch.device) -> list[float]:
    def finish(run: Callable[[], Any]) -> None:
        run()
        synchronise(device)

    for run in runs.values():
        finish(run)
    samples = interleaved({name: functools.partial(finish, run) for name, run in runs.items()}, 3, lambda: None)
    return [median(samples[name]) for name in runs]


def break_even(use: LinearUse, train: bool, device: torch.device) -> BreakEven:
    """Time it beside exact attention, doubling the length until it wins."""

    def both_at(length: int) -> list[float]:
        shape = *use.shape[:-2], length, use.shape[-1]
        rows = [torch.randn(shape, dtype=use.dtype, device=device, requires_grad=train) for _ in "qkv"]

        def step(attend: Callable[..., Tensor]) -> Callable[[], Any]:
            return lambda: torch.autograd.grad(attend(*rows).sum(), rows) if train else attend(*rows)

        with torch.set_grad_enabled(train):
            return _seconds(
                {"linear": step(use.attend), "exact": step(functools.partial(attention, causal=use.causal))}, device
            )

    lengths, times = [use.shape[-2]], [both_at(use.shape[-2])]
    while times[-1][1] < times[-1][0] < _LONGEST_PROBE_SECONDS and lengths[-1] < _LONGEST:
        lengths.append(2 * lengths[-1])
        times.append(both_at(lengths[-1]))
    turn = crossing(lengths, [exact / linear for linear, exact in times])
    return BreakEven(lengths[0], times[0][0], times[0][1], turn, lengths[-1])


def half_precision(traced: Trace, device: torch.device) -> HalfPrecision | None:
    """If the products ran in half precision: how one of their usual size compares with float32 on this device."""
    products = [x for x in traced.operators if x.part == "matrix_products" and x.tensors]
    dtype = max(products, key=lambda x: x.seconds).tensors[0].dtype if products else None
    if torch.is_autocast_enabled(device.type) and products:
        dtype = torch.get_autocast_dtype(device.type)
    if dtype not in (torch.float16, torch.bfloat16):
        return None
    size = 384 if device.type == "cpu" else 4096
    wide = torch.randn(size, size, device=device)
    half, linear = wide.to(dtype), nn.functional.linear
    with torch.autocast(device.type, enabled=False):
        slow, fast = _seconds({"half": lambda: linear(half, half), "wide": lambda: linear(wide, wide)}, device)
    return HalfPrecision(str(dtype).removeprefix("torch."), slow / fast)
