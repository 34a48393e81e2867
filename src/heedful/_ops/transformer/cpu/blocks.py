"""The stages of a layer's blocks. Each reads its operands from scratch arrays, and may leave its result in one."""

from collections.abc import Callable
from typing import Any

from heedful._core.strides import ceil_div
from heedful._cpu.runtime.jobs import RUN_TIME_LENGTH
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.programs import Stage
from heedful._ops.delta.cpu.plan import forward_stage
from heedful._ops.delta.spec import DeltaCall
from heedful._ops.transformer.cpu.attending import CODED, Attending, AttentionStages
from heedful._ops.transformer.cpu.job import LINEARIZED_CHUNK, ConvolveJob, LinearizedJob
from heedful._ops.transformer.cpu.passes import Sink
from heedful._ops.transformer.cpu.plan import CONVOLVE, LINEARIZED
from heedful._ops.transformer.cpu.scratch import Rows, Scratch
from heedful._ops.transformer.spec import (
    CACHED_KEYS,
    FIRST_KEYS,
    GIVEN_KEYS,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    Far,
    Node,
    Pause,
)

_PART_FEATURES, _LEAST_PIECE_TOKENS = 256, 256
_FLOPS_PER_ELEMENT = 50  # a convolution waits for memory


def arrays_of(index: int, node: Node, has_coded_cache: bool = False) -> tuple[list[Rows | Sink], Rows]:
    """For the layer's block with this number: where its operands go, and where its result is."""
    spec = node.detail
    if isinstance(spec, Convolution):
        return [x := Rows(f"{index}.x", 1, node.size)], x
    if isinstance(spec, Pause):
        spills: list[Rows | Sink] = [Rows(f"{index}.spill {x}", 1, size) for x, size in enumerate(spec.sizes)]
        return spills, Rows(f"{index}.out", 1, node.size)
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
    if spec.far:
        own = [Rows(f"{index}.{name}", spec.kv_heads, dim, False) for name, dim in sizes.items()]
        unturned = [x._replace(name=f"{x.name} unturned") for x in (q, own[0])]
        return [q, *own, *unturned * spec.far.is_unturned], out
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


def _linearized(
    scratch: Scratch, spec: Attention, far: Far, rows: list[Any], name: Callable[[Any], Any]
) -> list[Stage]:
    """If threads are left over, a first stage finds the past of each piece of a prompt, which then run side by side."""
    *given, out = map(scratch.by_heads, rows)
    arrays = dict(zip(("q", "k", "v", "far_q", "far_k"), (given * 2)[:5], strict=True)) | {
        "out": out,
        "bounds": "bounds",
    }
    arrays |= {field: name(x) for field, x in far.maps._asdict().items()}
    own = {"key_mask": "key_mask", "key_bounds": "rows", "past_rows": "keys", "past_sums": "values"}
    arrays |= {
        field: name(f"{spec.name}.{x}") for field, x in (own | {"next_rows": "keys", "next_sums": "values"}).items()
    }
    items, group = scratch.samples * spec.kv_heads, spec.heads // spec.kv_heads
    is_even = items % scratch.threads == 0 or items > 4 * scratch.threads
    pieces = 1 if is_even else max(min(scratch.length // _LEAST_PIECE_TOKENS, ceil_div(4 * scratch.threads, items)), 1)
    tokens = ceil_div(scratch.length, pieces * LINEARIZED_CHUNK) * LINEARIZED_CHUNK
    sizes = {"kv_heads": spec.kv_heads, "group": group, "dim": spec.dim, "value_dim": spec.value_dim}
    job = LinearizedJob(
        features=far.features,
        window=far.window,
        scale=spec.scale,
        pieces=pieces,
        piece_tokens=tokens,
        **sizes,
        **arrays,
    )
    head_flops = 2 * far.features * (spec.dim + spec.value_dim) * tokens
    if pieces == 1:
        return [Stage(LINEARIZED, job, items, head_flops * (group + 1))]
    shapes = {
        "rows": (FIRST_KEYS + far.window + 1, 2 * spec.dim + spec.value_dim + 1),
        "sums": (far.features, spec.value_dim + 1),
    }
    pasts = {
        x: scratch.named(f"past {x}", result((scratch.samples * pieces, spec.kv_heads, *shape)))
        for x, shape in shapes.items()
    }
    sweep = job.replace(out=None, piece_rows=pasts["rows"], piece_sums=pasts["sums"])
    job = job.replace(past_rows=pasts["rows"], past_sums=pasts["sums"], next_rows=None, next_sums=None)
    return [
        Stage(LINEARIZED, sweep, items, head_flops * pieces),
        Stage(LINEARIZED, job, items * pieces, head_flops * (group + 1)),
    ]


def stages_of(
    scratch: Scratch, index: int, node: Node, told: dict[str, Attending], name: Callable[[Any], Any]
) -> list[Stage]:
    """`name` gives what the program calls an array of the layer's, or None if it has no such."""
    if isinstance(spec := node.detail, Attention):
        arrays = arrays_of(index, node, told[spec.name].keys_dtype == CODED)
        if spec.far:
            return _linearized(scratch, spec, spec.far, [*arrays[0], arrays[1]], name)
        return AttentionStages(scratch, spec, told[spec.name], *arrays, name).stages()
    given, out = arrays_of(index, node)
    return [
        _convolution(scratch, spec, out, name)
        if isinstance(spec, Convolution)
        else _delta_rule(scratch, spec, given, name)
    ]
