"""The program for a stack of layers: one launch, however many they are."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from heedful._core.operands import ArrayType
from heedful._cpu.products.choice import product_for
from heedful._cpu.runtime.launch import PROGRAMS_KEPT
from heedful._cpu.runtime.layouts import Result, result
from heedful._cpu.runtime.programs import Image, Program, Source, Stage
from heedful._ops.attention.cpu.plan import tiled_stage
from heedful._ops.attention.spec import AttentionCall
from heedful._ops.encoder.cpu.plan import Division, any_strides, join_job, norm_job, weights_job
from heedful._ops.encoder.spec import LayerSpec

# Each scratch array with a row for each token, and its name as attention's (batch, heads, length, dim). The attention's
# output takes the place of the queries, since an item reads a row before it writes it.
_BY_HEADS = {"queries": "q", "keys": "k", "values": "v"}


@dataclass(frozen=True, eq=False)
class LayerKind:
    """Layers of one kind share the object, so that a stack's key is quick to hash."""

    spec: LayerSpec
    arrays: tuple[tuple[str, str, int], ...]  # each one's name, dtype and rank


layer_kind = functools.lru_cache(PROGRAMS_KEPT)(LayerKind)


class StackedLayer(NamedTuple):
    kind: LayerKind
    window: tuple[int | None, int | None]
    bias: str | None  # the dtype of the scores' bias
    rotary: str | None  # and of the cosines and sines


class Batch(NamedTuple):
    dtype: str
    samples: int
    length: int  # at least the true one
    has_key_mask: bool
    returns_keys: bool  # the caller reads "keys" and "values"


def _attention(layer: StackedLayer, prefix: str, results: Mapping[str, Result], threads: int) -> Stage:
    q, k, v = (ArrayType(*results[name][:2]) for name in "qkv")
    call = AttentionCall(q, k, v, left=layer.window[0], right=layer.window[1], scale=layer.kind.spec.scale)
    return tiled_stage(call, threads, out="q", q_bounds="bounds", k_bounds="bounds", bias=f"{prefix}scores_bias")


def _qkv(layer: StackedLayer, prefix: str, division: Division, x: str, **joining: Any) -> Stage:
    spec = layer.kind.spec
    linears = [weights_job(weights, prefix, target) for weights, target in zip(spec.qkvo[:3], _BY_HEADS, strict=True)]
    has_heads = layer.rotary or spec.head_norms[0].kind or spec.head_norms[1].kind
    return division.project(
        x,
        spec.sizes.dim,
        linears,
        spec.sizes.head_dim if has_heads else 1,
        norm=norm_job(spec.halves[0].before, prefix),
        q_norm=norm_job(spec.head_norms[0], prefix),
        k_norm=norm_job(spec.head_norms[1], prefix),
        cos=f"{prefix}cos",
        sin=f"{prefix}sin",
        **joining,
    )


def _stages_by_blocks(
    layers: Mapping[str, StackedLayer], division: Division, attend: Callable[[str], Stage], stream: str
) -> Iterator[Stage]:
    for index, (prefix, layer) in enumerate(layers.items()):
        x = stream if index else "x"
        yield _qkv(layer, prefix, division, x)
        yield attend(prefix)
        yield division.finish(layer.kind.spec, prefix, x, "out" if index == len(layers) - 1 else stream)


def _stages_by_rows(
    layers: Mapping[str, StackedLayer], division: Division, attend: Callable[[str], Stage]
) -> Iterator[Stage]:
    """Each branch joins the residual at the start of the next stage. One item writes the sum while others still read
    the residual, so that alternates between two arrays."""
    x = "x"
    joining: dict[str, Any] = {}
    for prefix, layer in layers.items():
        spec, (dim, heads, _, head_dim, hidden) = layer.kind.spec, layer.kind.spec.sizes
        yield _qkv(layer, prefix, division, x, **joining)
        yield attend(prefix)
        yield division.project("queries", heads * head_dim, [weights_job(spec.qkvo[3], prefix, "branch")])
        yield division.project(
            joining.get("joined", x),
            dim,
            [weights_job(spec.up, prefix, "hidden")],
            branch="branch",
            join=join_job(spec.halves[0], prefix),
            joined="middle",
            norm=norm_job(spec.halves[1].before, prefix),
            gate=weights_job(spec.gate, prefix),
            activation=spec.activation,
        )
        yield division.project("hidden", hidden, [weights_job(spec.down, prefix, "branch")])
        x, joining = "middle", {"branch": "branch", "join": join_job(spec.halves[1], prefix), "joined": "stream"}
    yield division.project(x, dim, [], branch="branch", join=joining["join"], joined="out")


def _sources(layers: Mapping[str, StackedLayer], batch: Batch) -> Iterator[tuple[str, Source]]:
    yield from ((name, any_strides(batch.dtype, 3)) for name in ("x", "out"))
    yield from (("places", any_strides("int64", 2)), ("bounds", any_strides("int64", 4)))
    if batch.has_key_mask:
        yield "key_mask", any_strides("bool", 4)
    for prefix, layer in layers.items():
        yield from ((prefix + name, any_strides(dtype, rank)) for name, dtype, rank in layer.kind.arrays)
        if layer.bias:
            yield f"{prefix}scores_bias", any_strides(layer.bias, 4)
        if layer.rotary:
            yield from ((prefix + name, any_strides(layer.rotary, 3)) for name in ("cos", "sin"))


@functools.lru_cache(PROGRAMS_KEPT)
def stack_image(stack: tuple[StackedLayer, ...], batch: Batch, division: Division) -> Image:
    """The layers have the same sizes. `_sources` gives the order of the inputs."""
    layers = {f"{index}.": layer for index, layer in enumerate(stack)}
    (dim, heads, kv_heads, head_dim, hidden), rows = stack[0].kind.spec.sizes, (batch.samples, batch.length)
    # Beside int8, attention keeps the model's precision: a head with huge scores suffers more from bfloat16.
    dtype = product_for(batch.dtype) if division.product == "int8" else division.product
    results, by_heads = {}, {}
    for (name, alias), count in zip(_BY_HEADS.items(), (heads, kv_heads, kv_heads), strict=True):
        results[name] = result((*rows, count * head_dim), dtype, zeroed=batch.returns_keys)
        by_heads[alias] = result((batch.samples, count, batch.length, head_dim), dtype, heads_last=True)

    def attend(prefix: str) -> Stage:
        return _attention(layers[prefix], prefix, by_heads, division.threads)

    if division.is_by_rows:
        scratch = {"branch": dim, "middle": dim, "hidden": hidden} | ({"stream": dim} if len(stack) > 1 else {})
        stages = list(_stages_by_rows(layers, division, attend))
    else:  # between layers the residual stays in float32
        scratch = {"stream": dim} if len(stack) > 1 and batch.dtype != "float32" else {}
        stages = list(_stages_by_blocks(layers, division, attend, "stream" if scratch else "out"))
    results |= {name: result((*rows, width)) for name, width in scratch.items()}
    aliases = {alias: (name, by_heads[alias]) for name, alias in _BY_HEADS.items()}
    return Image(Program(stages, results, division.threads, aliases), dict(_sources(layers, batch)))
