"""The program for a stack of layers: one launch, however many they are."""

import functools
import itertools
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from heedful._cpu.products.choice import product_for
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.launch import PROGRAMS_KEPT
from heedful._cpu.runtime.programs import Image, Program, Source, Stage
from heedful._ops.attention.cpu.plan import tiled_stage
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.transformer.cpu.attending import Cached, cache_stage
from heedful._ops.transformer.cpu.plan import (
    FEW_TOKENS,
    Division,
    any_strides,
    join_job,
    norm_job,
    rounded_up,
    weights_job,
)
from heedful._ops.transformer.cpu.recurrent import gated_attention_stages, recurrent_stages, state_sources
from heedful._ops.transformer.cpu.scratch import Batch, Scratch
from heedful._ops.transformer.spec import Half, LayerSpec, Weights

# Each scratch array with a row for each token, and its name as attention's (batch, heads, length, dim). The attention's
# output takes the place of the queries, since an item reads a row before it writes it.
_BY_HEADS = {"queries": "q", "keys": "k", "values": "v"}


@dataclass(frozen=True, eq=False)
class LayerKind:
    """Layers of one kind share the object, so that a stack's key is quick to hash."""

    spec: LayerSpec
    arrays: tuple[tuple[str, str, int], ...]  # each one's name, dtype and rank


layer_kind = functools.lru_cache(PROGRAMS_KEPT)(LayerKind)


class Attending(NamedTuple):
    """What a call tells a layer's attention."""

    window: tuple[int | None, int | None]
    rotary: str | None  # the dtype of the cosines and sines
    rotary_dim: int
    bias: str | None  # the dtype of the scores' bias, without a cache
    cache: Cached | None  # which gets the new keys and values
    cross: Cached | None
    has_states: bool = False  # of a recurrent layer


def _sources(prefix: str, kind: LayerKind, attending: Attending, dtype: str) -> Iterator[tuple[str, Source]]:
    yield from ((prefix + name, any_strides(dtype, rank)) for name, dtype, rank in kind.arrays)
    if attending.rotary:
        yield from ((prefix + name, any_strides(attending.rotary, 3)) for name in ("cos", "sin"))
    if attending.bias:
        yield f"{prefix}scores_bias", any_strides(attending.bias, 4)
    for name, cached in ("cache.", attending.cache), ("cross.", attending.cross):
        yield from cached.sources(prefix + name, dtype).items() if cached else ()
    yield from state_sources(prefix, dtype).items() if attending.has_states else ()


class _Stack:
    """Its stages, and the scratch arrays that they use."""

    def __init__(
        self, kinds: tuple[LayerKind, ...], calls: tuple[Attending, ...], batch: Batch, division: Division
    ) -> None:
        self._layers = [
            (f"{index}.", kind.spec, call) for index, (kind, call) in enumerate(zip(kinds, calls, strict=True))
        ]
        self._division, self._sizes = division, kinds[0].spec.sizes
        # Beside int8, attention keeps the model's precision: a head with huge scores suffers more from bfloat16.
        self.scratch = Scratch(batch, product_for(batch.dtype) if division.product == "int8" else division.product)

    def _qkv(self, prefix: str, spec: LayerSpec, call: Attending, x: str, **joining: Any) -> Stage:
        (q, k, v, _), (_, heads, kv_heads, head_dim, _) = spec.qkvo, spec.sizes
        counts = (heads,) if call.cache else (heads, kv_heads, kv_heads)
        for (name, alias), count in zip(_BY_HEADS.items(), counts, strict=False):
            self.scratch.by_heads(name, alias, count, head_dim)
        cache, rows = (f"{prefix}cache.", f"{prefix}cache.rows") if call.cache else ("", None)
        has_heads = call.rotary or call.cache or spec.head_norms[0].kind or spec.head_norms[1].kind
        return self._division.project(
            x,
            spec.sizes.dim,
            [
                weights_job(q, prefix, "queries"),
                weights_job(k, prefix, f"{cache}keys", rows),
                weights_job(v, prefix, f"{cache}values", rows),
            ],
            spec.sizes.head_dim if has_heads else 1,
            norm=norm_job(spec.halves[0].before, prefix),
            q_norm=norm_job(spec.head_norms[0], prefix),
            k_norm=norm_job(spec.head_norms[1], prefix),
            rotary_dim=call.rotary_dim,
            cos=f"{prefix}cos",
            sin=f"{prefix}sin",
            **joining,
        )

    def _attention(self, prefix: str, spec: LayerSpec, call: Attending) -> Stage:
        (left, right), keys, threads = (
            call.window,
            self.scratch.heads_type(spec.sizes.kv_heads, spec.sizes.head_dim),
            self._division.threads,
        )
        options: dict[str, Any] = {"left": left, "right": right, "scale": spec.scale, "softcap": spec.softcap}
        attention = AttentionCall(self.scratch.heads_type(spec.sizes.heads, spec.sizes.head_dim), keys, keys)._replace(
            **options
        )
        if call.cache:
            return cache_stage(attention, call.cache, f"{prefix}cache.", threads, self.scratch.results)
        return tiled_stage(
            attention, threads, out="q", q_bounds="bounds", k_bounds="bounds", bias=f"{prefix}scores_bias"
        )

    def _mixing(self, prefix: str, spec: LayerSpec, call: Attending, **start: Any) -> Generator[Stage, None, str]:
        """The layer's first half, up to its output projection. It returns the name of that one's input."""
        if spec.recurrent:
            return (yield from recurrent_stages(self.scratch, self._division, prefix, spec, start))
        yield self._qkv(prefix, spec, call, **start)
        yield self._attention(prefix, spec, call)
        if spec.output_gate.rows:
            yield from gated_attention_stages(self.scratch, self._division, prefix, spec, start)
        return "queries"

    def _by_blocks(self) -> Iterator[Stage]:
        needs_float32 = (
            len(self._layers) > 1 and self.scratch.batch.dtype != "float32"
        )  # for the residual between layers
        stream = self.scratch.rows("stream", self._sizes.dim) if needs_float32 else "out"
        for index, (prefix, spec, call) in enumerate(self._layers):
            x = stream if index else "x"
            mixed = yield from self._mixing(prefix, spec, call, x=x)
            yield self._division.finish(spec, prefix, x, mixed, "out" if index == len(self._layers) - 1 else stream)

    def _by_products(self) -> Iterator[Stage]:
        """Each branch joins the residual at the start of the next stage. One item writes the sum while others still
        read the residual, so that alternates between two arrays."""
        dim, hidden, project = self._sizes.dim, self._sizes.hidden, self._division.project
        streams = itertools.cycle(("stream", "other stream"))
        branch, wide = self.scratch.rows("branch", dim), self.scratch.rows("hidden", hidden)
        start: dict[str, Any] = {"x": "x"}  # how the next stage finds the residual

        def end_branch(source: str, width: int, weights: Weights, half: Half, prefix: str) -> Stage:
            residual = self.scratch.rows(start["joined"], dim) if "joined" in start else "x"
            start.update(x=residual, branch=branch, join=join_job(half, prefix), joined=next(streams))
            return project(source, width, [weights_job(weights, prefix, branch)])

        for prefix, spec, call in self._layers:
            heads, head_dim = spec.sizes.heads, spec.sizes.head_dim
            mixed = yield from self._mixing(prefix, spec, call, **start)
            yield end_branch(mixed, heads * head_dim, spec.qkvo[3], spec.halves[0], prefix)
            if call.cross and (cross := spec.cross):
                norm, queries = norm_job(cross.half.before, prefix), self.scratch.heads_type(heads, head_dim)
                yield project(dim=dim, linears=[weights_job(cross.q, prefix, "queries")], norm=norm, **start)
                attention = AttentionCall(queries, queries, queries, scale=cross.scale)
                yield cache_stage(
                    attention, call.cross, f"{prefix}cross.", self._division.threads, self.scratch.results
                )
                yield end_branch("queries", heads * head_dim, cross.o, cross.half, prefix)
            yield project(
                dim=dim,
                linears=[weights_job(spec.up, prefix, wide)],
                norm=norm_job(spec.halves[1].before, prefix),
                gate=weights_job(spec.gate, prefix),
                activation=spec.activation,
                **start,
            )
            yield end_branch(wide, hidden, spec.down, spec.halves[1], prefix)
        start["joined"] = "out"
        yield project(dim=dim, linears=[], **start)

    def stages(self) -> list[Stage]:
        is_by_products = self._division.is_by_rows or any(call.cross for _, _, call in self._layers)
        return list(self._by_products() if is_by_products else self._by_blocks())


def _step_kernels(
    kinds: tuple[LayerKind, ...], calls: tuple[Attending, ...], batch: Batch, division: Division
) -> Iterable[Kernel]:
    """A prompt that fills a cache is mostly followed by steps of one token."""
    if not (calls[0].cache or calls[0].has_states):
        return ()
    is_few = batch.samples <= FEW_TOKENS
    step = division._replace(tokens=batch.samples if is_few else rounded_up(batch.samples), is_few=is_few)
    return dict.fromkeys(stage.kernel for stage in _Stack(kinds, calls, batch._replace(length=1), step).stages())


@functools.lru_cache(PROGRAMS_KEPT)
def stack_image(kinds: tuple[LayerKind, ...], calls: tuple[Attending, ...], batch: Batch, division: Division) -> Image:
    """The layers stack with each other, and all or none have a cache. The inputs are those below, then `_sources`."""
    sources = {name: any_strides(batch.dtype, 3) for name in ("x", "out")}
    sources |= {"places": any_strides("int64", 2), "bounds": any_strides("int64", 4)}
    sources |= {"key_mask": any_strides("bool", 4)} if batch.has_key_mask else {}
    for index, (kind, call) in enumerate(zip(kinds, calls, strict=True)):
        sources.update(_sources(f"{index}.", kind, call, batch.dtype))
    stack = _Stack(kinds, calls, batch, division)
    upcoming = functools.partial(_step_kernels, kinds, calls, batch, division)
    program = Program(stack.stages(), stack.scratch.results, division.threads, stack.scratch.aliases, upcoming)
    return Image(program, sources)
