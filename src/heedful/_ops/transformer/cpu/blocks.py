"""The stages of a layer's blocks. Each reads its operands from scratch arrays, and may leave its result in one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from heedful._core.operands import ArrayType
from heedful._core.strides import ceil_div
from heedful._cpu.runtime.jobs import RUN_TIME_LENGTH
from heedful._cpu.runtime.layouts import Result, result
from heedful._cpu.runtime.programs import Source, Stage
from heedful._cpu.target import padded
from heedful._ops.attention.cpu.job import DECODE_ROWS, ForwardJob
from heedful._ops.attention.cpu.plan import DECODE, ITEMS_PER_THREAD, job_for, tiled_stage
from heedful._ops.attention.spec import FARTHEST, AttentionCall
from heedful._ops.delta.cpu.plan import forward_stage
from heedful._ops.delta.spec import DeltaCall
from heedful._ops.transformer.cpu.job import ConvolveJob
from heedful._ops.transformer.cpu.passes import Sink
from heedful._ops.transformer.cpu.plan import CONVOLVE, any_strides
from heedful._ops.transformer.spec import CACHED_KEYS, OWN_KEYS, Attention, Convolution, DeltaRule, Experts, Node

_LEAST_SPLIT_KEYS = 64
_PART_FEATURES = 256
_FLOPS_PER_ELEMENT = 50  # a convolution waits for memory


class Attending(NamedTuple):
    """What a call tells one attention."""

    window: tuple[int | None, int | None] = (None, None)
    has_key_mask: bool = False
    has_mask: bool = False
    bias: str | None = None  # its dtype
    has_sinks: bool = False
    keys: int = 0  # roughly how many, unless they are the tokens' own
    keys_dtype: str = "float32"

    def sources(self, spec: Attention) -> dict[str, Source]:
        """`rows` holds the first row that is seen, the end, and the first new row."""
        sources = {}
        if spec.keys != OWN_KEYS:
            sources = dict.fromkeys(("keys", "values"), any_strides(self.keys_dtype, 4))
            sources["rows"] = Source("int64", 4, (3,), 8)
        dtypes = {"key_mask": self.has_key_mask and "bool", "mask": self.has_mask and "bool", "bias": self.bias}
        dtypes["sinks"] = self.has_sinks and "float32"
        sources |= {name: any_strides(dtype, 4) for name, dtype in dtypes.items() if dtype}
        return {f"{spec.name}.{name}": source for name, source in sources.items()}


class Rows(NamedTuple):
    """A scratch array with a row for each token. All the layers share it."""

    name: str
    heads: int
    dim: int
    is_float32: bool = True  # or else it has attention's dtype
    is_padded: bool = False  # to whole vectors

    def __str__(self) -> str:
        return f"{self.name} {self.heads} x {self.dim}{' floats' * self.is_float32}{' padded' * self.is_padded}"


def arrays_of(index: int, node: Node) -> tuple[list[Rows | Sink], Rows]:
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
    if spec.keys == CACHED_KEYS:
        return [q, *(Sink(f"{spec.name}.{name}", dim, f"{spec.name}.rows") for name, dim in sizes.items())], out
    own = [Rows(f"{index}.{name}", spec.kv_heads, dim, False) for name, dim in sizes.items()]
    return [q, *own * (spec.keys == OWN_KEYS)], out


class Scratch:
    def __init__(self, samples: int, length: int, heads_dtype: str, threads: int) -> None:
        self.samples, self.length, self.heads_dtype, self.threads = samples, length, heads_dtype, threads
        self.results: dict[str, Result] = {}
        self.aliases: dict[str, tuple[str, Result]] = {}

    def type_of(self, rows: Rows) -> ArrayType:
        dtype = "float32" if rows.is_float32 else self.heads_dtype
        return ArrayType(dtype, (self.samples, rows.heads, self.length, rows.dim))

    def add(self, rows: Rows) -> None:
        width = padded(rows.dim) if rows.is_padded else rows.heads * rows.dim
        self.results[str(rows)] = result((self.samples, self.length, width), self.type_of(rows).dtype)

    def by_heads(self, rows: Rows) -> str:
        """Its name as (batch, heads, length, head size)."""
        dtype, shape = self.type_of(rows)
        self.aliases[f"{rows} by heads"] = str(rows), result(shape, dtype, heads_last=True)
        return f"{rows} by heads"

    def _attention(
        self, spec: Attention, told: Attending, given: list[Any], out: Rows, name: Callable[[Any], Any]
    ) -> Stage:
        q, (left, right), is_own = self.type_of(given[0]), told.window, spec.keys == OWN_KEYS
        k, v = (
            ArrayType(
                q.dtype if is_own else told.keys_dtype, (self.samples, spec.kv_heads, told.keys or self.length, dim)
            )
            for dim in (spec.dim, spec.value_dim)
        )
        call = AttentionCall(q, k, v, left=left, right=right, scale=spec.scale, softcap=spec.softcap)
        operands = {field: name(f"{spec.name}.{field}") for field in ("key_mask", "mask", "bias", "sinks")}
        operands |= {"q": self.by_heads(given[0]), "out": self.by_heads(out), "q_bounds": "bounds"}
        if is_own:
            own = {"k": self.by_heads(given[1]), "v": self.by_heads(given[2]), "k_bounds": "bounds"}
            return tiled_stage(call, self.threads, **operands, **own)
        operands |= {
            field: name(f"{spec.name}.{x}") for field, x in {"k": "keys", "v": "values", "k_bounds": "rows"}.items()
        }
        is_step = self.length * spec.heads // spec.kv_heads <= DECODE_ROWS
        stage = self._step(call, told, operands) if is_step else tiled_stage(call, self.threads, **operands)
        return stage._replace(job=stage.job.replace(k_length=FARTHEST))  # the caller has checked `rows`

    def _step(self, call: AttentionCall, told: Attending, operands: dict[str, Any]) -> Stage:
        (_, heads, _, dim), (_, kv_heads, _, value_dim), threads = call.q.shape, call.v.shape, self.threads
        rows, problems = self.length * heads // kv_heads, self.samples * kv_heads
        splits = threads // math.gcd(problems, threads) if problems < ITEMS_PER_THREAD * threads else 1
        splits = max(min(splits, told.keys // _LEAST_SPLIT_KEYS), 1)
        if splits > 1:
            shape = problems * splits, rows, padded(value_dim) + 2
            operands |= {"partials": f"partials {shape}", "arrivals": f"arrivals {problems}"}
            self.results[operands["partials"]] = result(shape)
            self.results[operands["arrivals"]] = result((problems,), "int64", zeroed=True)
        job = job_for(ForwardJob, call, chunk_tiles=1, splits=splits, **operands)
        return Stage(DECODE, job, problems * splits, 4 * padded(rows) * dim * told.keys / splits)

    def _convolution(self, spec: Convolution, x: Rows, name: Callable[[Any], Any]) -> Stage:
        parts, arrays = ceil_div(x.dim, _PART_FEATURES), {"x": str(x), "taps": name(spec.taps), "past": name(spec.past)}
        sizes = {"samples": self.samples, "features": x.dim, "parts": parts, "part_size": _PART_FEATURES}
        job = ConvolveJob(tokens=RUN_TIME_LENGTH, width=spec.width, **sizes, **arrays)
        return Stage(CONVOLVE, job, self.samples * parts, _FLOPS_PER_ELEMENT * x.dim * self.length / parts)

    def _delta_rule(self, spec: DeltaRule, given: list[Any], name: Callable[[Any], Any]) -> Stage:
        operands = dict(zip(("q", "k", "v", "beta", "log_decay"), map(self.by_heads, given), strict=True))
        operands |= {"out": operands["v"], "state": name(spec.state), "new_state": name(spec.state)}
        q, k, v = map(self.type_of, given[:3])
        call = DeltaCall(q, k, v, scale=spec.key_dim**-0.5, normalize_qk=spec.normalizes)
        return forward_stage(call, self.threads, **operands)

    def stage(self, index: int, node: Node, told: dict[str, Attending], name: Callable[[Any], Any]) -> Stage:
        """`name` gives what the program calls an array of the layer's, or None if it has no such."""
        spec, (given, out) = node.detail, arrays_of(index, node)
        if isinstance(spec, Attention):
            return self._attention(spec, told[spec.name], given, out, name)
        return (
            self._convolution(spec, out, name) if isinstance(spec, Convolution) else self._delta_rule(spec, given, name)
        )
