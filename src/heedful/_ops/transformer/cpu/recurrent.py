"""The stages of a hybrid model's layers: the gated delta rule, and the gate on attention's output.

`start` tells a projection how to find the layer's input. It has three linear layers at most, so gates need another.
"""

from collections.abc import Generator, Iterator
from typing import Any

from heedful._core.strides import ceil_div
from heedful._cpu.runtime.kernel import Kernel
from heedful._cpu.runtime.programs import Source, Stage
from heedful._ops.delta.cpu.plan import forward_stage
from heedful._ops.delta.spec import DeltaCall
from heedful._ops.transformer.cpu.job import ConvolveJob, OutputGateJob, TokensJob, WriteGatesJob
from heedful._ops.transformer.cpu.plan import (
    CONVOLVE,
    OUTPUT_GATE,
    WRITE_GATES,
    Division,
    any_strides,
    norm_job,
    weights_job,
)
from heedful._ops.transformer.cpu.scratch import Batch, Scratch
from heedful._ops.transformer.spec import LayerSpec, Norm

_PART_FEATURES, _PART_TOKENS = 256, 64
_FLOPS_PER_ELEMENT = 50  # these kernels wait for memory


def state_sources(prefix: str, dtype: str) -> dict[str, Source]:
    return {f"{prefix}past": any_strides(dtype, 3), f"{prefix}state": any_strides("float32", 4)}


def _by_tokens(kernel: Kernel, kind: type[TokensJob], batch: Batch, features: int, **fields: Any) -> Stage:
    parts = ceil_div(batch.length, _PART_TOKENS)
    job = kind(features=features, parts=parts, part_size=_PART_TOKENS, **fields)
    return Stage(kernel, job, batch.samples * parts, _FLOPS_PER_ELEMENT * features * batch.length / parts)


def _by_features(batch: Batch, features: int, **fields: Any) -> Stage:
    parts = ceil_div(features, _PART_FEATURES)
    job = ConvolveJob(features=features, parts=parts, part_size=_PART_FEATURES, **fields)
    return Stage(CONVOLVE, job, batch.samples * parts, _FLOPS_PER_ELEMENT * features * batch.length / parts)


def _output_gate(batch: Batch, prefix: str, spec: LayerSpec, norm: Norm, **operands: str | None) -> Stage:
    head_dim, features = spec.sizes.head_dim, spec.output_gate.rows
    return _by_tokens(
        OUTPUT_GATE, OutputGateJob, batch, features, head_dim=head_dim, norm=norm_job(norm, prefix), **operands
    )


def gated_attention_stages(
    scratch: Scratch, division: Division, prefix: str, spec: LayerSpec, start: dict[str, Any]
) -> Iterator[Stage]:
    """They follow the attention."""
    gates, norm = (
        scratch.rows("gates", spec.output_gate.rows, scratch.heads_dtype),
        norm_job(spec.halves[0].before, prefix),
    )
    linears = [weights_job(spec.output_gate, prefix, gates)]
    yield division.project(dim=spec.sizes.dim, linears=linears, head_dim=spec.sizes.head_dim, norm=norm, **start)
    yield _output_gate(scratch.batch, prefix, spec, Norm(), x="queries", gates=gates, key_mask=None)


def recurrent_stages(
    scratch: Scratch, division: Division, prefix: str, spec: LayerSpec, start: dict[str, Any]
) -> Generator[Stage, None, str]:
    """Each works in place, and the output takes the place of v. It returns that one's name."""
    own, (dim, heads, key_heads, head_dim, _), batch = spec.recurrent, spec.sizes, scratch.batch
    assert own is not None
    shapes = {"q": (key_heads, own.key_dim), "k": (key_heads, own.key_dim), "v": (heads, head_dim)}
    qkv = [scratch.by_heads(f"delta {name}", f"{name} by heads", *shape) for name, shape in shapes.items()]
    beta, decays = (scratch.by_heads(name, f"{name} by heads", heads, 1, "float32") for name in ("betas", "decays"))
    gates = scratch.rows("delta gates", heads * head_dim, scratch.heads_dtype)
    for weights, targets in (spec.qkvo[:3], qkv), ((spec.output_gate, own.beta, own.decay), (gates, beta, decays)):
        linears = [weights_job(each, prefix, target) for each, target in zip(weights, targets, strict=True)]
        yield division.project(dim=dim, linears=linears, norm=norm_job(spec.halves[0].before, prefix), **start)

    first_channel = 0
    convolution = {
        "taps": prefix + own.taps,
        "past": f"{prefix}past",
        "width": own.width,
        "activation": spec.activation,
    }
    for x, projection in zip(qkv, spec.qkvo, strict=False):
        yield _by_features(batch, projection.rows, x=x, first_channel=first_channel, **convolution)
        first_channel += projection.rows
    rates = {"log_rates": prefix + own.log_rates, "decay_bias": prefix + own.decay_bias}
    yield _by_tokens(WRITE_GATES, WriteGatesJob, batch, heads, x=beta, decays=decays, **rates)

    q, k, v = (scratch.heads_type(*shape) for shape in shapes.values())
    operands = {name: f"{name} by heads" for name in shapes} | {"out": "v by heads"}
    operands |= {"beta": "betas by heads", "log_decay": "decays by heads"}
    operands |= dict.fromkeys(("state", "new_state"), f"{prefix}state")
    # It is not told of padding, which decays the state in the model's own code too.
    yield forward_stage(
        DeltaCall(q, k, v, scale=spec.scale, normalize_qk=True), division.threads, key_mask=None, **operands
    )
    yield _output_gate(batch, prefix, spec, own.norm, x=qkv[2], gates=gates)
    return qkv[2]
