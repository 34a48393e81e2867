"""The stages of a layer's blocks. Each reads its operands from scratch arrays, and may leave its result in one."""

from collections.abc import Callable
from typing import Any

from heedful._core.strides import ceil_div
from heedful._cpu.runtime.jobs import RUN_TIME_LENGTH
from heedful._cpu.runtime.programs import Stage
from heedful._ops.delta.cpu.plan import forward_stage
from heedful._ops.delta.spec import DeltaCall
from heedful._ops.transformer.cpu.attending import CODED, Attending, AttentionStages
from heedful._ops.transformer.cpu.job import ConvolveJob
from heedful._ops.transformer.cpu.passes import Sink
from heedful._ops.transformer.cpu.plan import CONVOLVE
from heedful._ops.transformer.cpu.scratch import Rows, Scratch
from heedful._ops.transformer.spec import CACHED_KEYS, GIVEN_KEYS, Attention, Convolution, DeltaRule, Experts, Node

_PART_FEATURES = 256
_FLOPS_PER_ELEMENT = 50  # a convolution waits for memory


def arrays_of(index: int, node: Node, has_coded_cache: bool = False) -> tuple[list[Rows | Sink], Rows]:
    """For the layer's block with this number: where its operands go, and where its result is."""
    spec = node.detail
    if isinstance(spec, Convolution):
        return [x := Rows(f"{index}.x", 1, node.size)], x
    if isinstance(spec, Experts):
        sizes = {"x": spec.layer.nodes[0].size, "choices": spec.slots, "weights": spec.slots, "out": node.size}
        *given, out = (Rows(f"{index}.{name}", 1, size, is_padded=True) for name, size in sizes.items())
        return [*given], out
    if isinstance(spec, DeltaRule):
        q, k = (Rows(f"{index}.{name}", spec.key_heads, spec.key_dim, False) for name in "qk")
        v = Rows(f"{index}.v", spec.heads, spec.value_dim, False)
        return [q, k, v, Rows(f"{index}.beta", spec.heads, 1), Rows(f"{index}.decay", spec.heads, 1)], v
    # An item reads a query before it writes that row's output, which can therefore take its place.
    q, out = (Rows(f"{index}.q", spec.heads, dim, False) for dim in (spec.dim, spec.value_dim))
    sizes = {"keys": spec.dim, "values": spec.value_dim}
    if spec.keys == CACHED_KEYS and has_coded_cache:
        return [q, *(Rows(f"{index}.new {x}", spec.kv_heads, dim, is_zeroed=True) for x, dim in sizes.items())], out
    if spec.keys == CACHED_KEYS:
        return [q, *(Sink(f"{spec.name}.{name}", dim, f"{spec.name}.new_rows") for name, dim in sizes.items())], out
    own = [Rows(f"{index}.{name}", spec.kv_heads, dim, False) for name, dim in sizes.items()]
    return [q, *own * (spec.keys != GIVEN_KEYS)], out


def _convolution(scratch: Scratch, spec: Convolution, x: Rows, name: Callable[[Any], Any]) -> Stage:
    parts, arrays = ceil_div(x.dim, _PART_FEATURES), {"x": str(x), "taps": name(spec.taps), "past": name(spec.past)}
    sizes = {"samples": scratch.samples, "features": x.dim, "parts": parts, "part_size": _PART_FEATURES}
    job = ConvolveJob(tokens=RUN_TIME_LENGTH, width=spec.width, **sizes, **arrays)
    return Stage(CONVOLVE, job, scratch.samples * parts, _FLOPS_PER_ELEMENT * x.dim * scratch.length / parts)


def _delta_rule(scratch: Scratch, spec: DeltaRule, given: list[Any], name: Callable[[Any], Any]) -> Stage:
    operands = dict(zip(("q", "k", "v", "beta", "log_decay"), map(scratch.by_heads, given), strict=True))
    operands |= {"out": operands["v"], "state": name(spec.state), "new_state": name(spec.state)}
    q, k, v = map(scratch.type_of, given[:3])
    call = DeltaCall(q, k, v, scale=spec.key_dim**-0.5, normalize_qk=spec.normalizes)
    return forward_stage(call, scratch.threads, **operands)


def stages_of(
    scratch: Scratch, index: int, node: Node, told: dict[str, Attending], name: Callable[[Any], Any]
) -> list[Stage]:
    """`name` gives what the program calls an array of the layer's, or None if it has no such."""
    if isinstance(spec := node.detail, Attention):
        arrays = arrays_of(index, node, told[spec.name].keys_dtype == CODED)
        return AttentionStages(scratch, spec, told[spec.name], *arrays, name).stages()
    given, out = arrays_of(index, node)
    return [
        _convolution(scratch, spec, out, name)
        if isinstance(spec, Convolution)
        else _delta_rule(scratch, spec, given, name)
    ]
