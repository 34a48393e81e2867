"""Reading a layer's modules into a `Layer`. One function serves every class that is built in its way.

A function raises AttributeError for a layer of another build. What it returns is believed only after a trial.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from heedful._frameworks.transformers import release_refusal
from heedful._models.layer import Cross, Layer, Projection, Recurrent, Undescribed
from heedful._models.patches import original_class

CACHE_KEYWORDS = "cache", "past_key_values"


def _either(module: Any, *names: str) -> Any:
    """Libraries and their releases differ in these names."""
    return getattr(module, next((name for name in names if hasattr(module, name)), names[0]))


def _rate(dropout: Any) -> Any:
    return 0.0 if type(dropout) is nn.Identity else dropout.p if isinstance(dropout, nn.Module) else dropout


def _rates(*dropouts: Any) -> Any:
    return tuple(map(_rate, dropouts))


def _optional(module: nn.Module) -> Any:
    return None if type(module) is nn.Identity else module


def _each(*linears: Any) -> tuple[Projection, ...]:
    return tuple(map(Projection, linears))


def _parts(linear: Any, count: int, weight: str = "weight", bias: str = "bias") -> tuple[Projection, ...]:
    return tuple(Projection(linear, part, count, weight, bias) for part in range(count))


def _projections(attention: Any) -> tuple[Projection, ...]:
    return _each(attention.q_proj, attention.k_proj, attention.v_proj, _either(attention, "out_proj", "o_proj"))


def _mlp(up: Any, activation: Any, down: Any) -> Any:
    return Projection(up), activation, Projection(down)


def _fc_mlp(mlp: Any) -> Any:
    return _mlp(mlp.fc1, _either(mlp, "activation_fn", "activation", "act"), mlp.fc2)


def _without_stochastic_depth(layer: Any, *drop_paths: nn.Module) -> None:
    if layer.training and any(type(each) is not nn.Identity for each in drop_paths):
        raise Undescribed("it trains with stochastic depth")


def _bert_like(m: Any, activation: Any, norms: Any, scale: float) -> Layer:
    a, after = m.attention.self, m.attention.output
    qkvo, mlp = _each(a.query, a.key, a.value, after.dense), _mlp(m.intermediate.dense, activation, m.output.dense)
    return Layer(
        a, qkvo, a.attention_head_size, scale, mlp, norms, _rates(a.dropout, after.dropout, 0.0, m.output.dropout)
    )


def _bert(m: Any) -> Layer:
    norms = m.attention.output.LayerNorm, m.output.LayerNorm
    return _bert_like(m, m.intermediate.intermediate_act_fn, norms, m.attention.self.scaling)


def _esm(m: Any) -> Layer:
    a, norms = m.attention.self, (m.attention.LayerNorm, m.LayerNorm)
    layer = _bert_like(m, nn.functional.gelu, norms, a.scaling * a.attention_head_size**-0.5)
    return layer._replace(is_rotary=a.position_embedding_type == "rotary")


def _albert(m: Any) -> Layer:
    a, mlp = m.attention, _mlp(m.ffn, m.activation, m.ffn_output)
    qkvo, norms = _each(a.query, a.key, a.value, a.dense), (a.LayerNorm, m.full_layer_layer_norm)
    return Layer(
        a, qkvo, a.attention_head_size, a.scaling, mlp, norms, _rates(a.attention_dropout, a.output_dropout, 0.0, 0.0)
    )


def _distilbert(m: Any) -> Layer:
    a, mlp, norms = m.attention, _mlp(m.ffn.lin1, m.ffn.activation, m.ffn.lin2), (m.sa_layer_norm, m.output_layer_norm)
    qkvo = _each(a.q_lin, a.k_lin, a.v_lin, a.out_lin)
    return Layer(a, qkvo, a.attention_head_size, a.scaling, mlp, norms, _rates(a.dropout, 0.0, 0.0, m.ffn.dropout))


def _mpnet(m: Any) -> Layer:
    a, norms = m.attention.attn, (m.attention.LayerNorm, m.output.LayerNorm)
    mlp, size = _mlp(m.intermediate.dense, m.intermediate.intermediate_act_fn, m.output.dense), a.attention_head_size
    dropouts = _rates(a.dropout, m.attention.dropout, 0.0, m.output.dropout)
    return Layer(a, _each(a.q, a.k, a.v, a.o), size, size**-0.5, mlp, norms, dropouts)


def _modernbert(m: Any) -> Layer:
    a, (up, gate), norms = m.attn, _parts(m.mlp.Wi, 2), (_optional(m.attn_norm), m.mlp_norm)
    qkvo, mlp = (*_parts(a.Wqkv, 3), Projection(a.Wo)), (up, m.mlp.act, Projection(m.mlp.Wo))
    dropouts = _rates(a.attention_dropout, a.out_drop, m.mlp.drop, 0.0)
    return Layer(a, qkvo, a.head_dim, a.head_dim**-0.5, mlp, norms, dropouts, gate=gate, is_rotary=True)


def _llama(m: Any) -> Layer:
    """Qwen3 and Gemma 3 add norms of the heads."""
    a, f, norms = m.self_attn, m.mlp, (m.input_layernorm, m.post_attention_layernorm)
    mlp, dropouts = _mlp(f.gate_proj, f.act_fn, f.down_proj), _rates(a.attention_dropout, 0.0, 0.0, 0.0)
    layer = Layer(a, _projections(a), a.head_dim, a.scaling, mlp, norms, dropouts, gate=Projection(f.up_proj))
    return layer._replace(head_norms=(getattr(a, "q_norm", None), getattr(a, "k_norm", None)), is_rotary=True)


def _gemma2(m: Any) -> Layer:
    return _llama(m)._replace(
        norms=(m.input_layernorm, m.pre_feedforward_layernorm),
        branch_norms=(m.post_attention_layernorm, m.post_feedforward_layernorm),
        softcap=m.self_attn.attn_logit_softcapping,
    )


def _phi3(m: Any) -> Layer:
    a, (up, gate), norms = m.self_attn, _parts(m.mlp.gate_up_proj, 2), (m.input_layernorm, m.post_attention_layernorm)
    group, mlp = a.num_key_value_groups, (up, m.mlp.activation_fn, Projection(m.mlp.down_proj))
    q, *_, k, v = _parts(a.qkv_proj, group + 2)
    qkvo, dropouts = (
        (q._replace(span=group), k, v, Projection(a.o_proj)),
        _rates(a.attention_dropout, m.resid_attn_dropout, 0.0, m.resid_mlp_dropout),
    )
    return Layer(a, qkvo, a.head_dim, a.scaling, mlp, norms, dropouts, gate=gate, is_rotary=True, may_turn_part=True)


def _qwen3_5(m: Any) -> Layer:
    if hasattr(m, "self_attn"):
        layer = _llama(m)
        q, gate = (each._replace(heads=each.rows // layer.head_dim) for each in _parts(m.self_attn.q_proj, 2))
        return layer._replace(qkvo=(q, *layer.qkvo[1:]), output_gate=gate, may_turn_part=True)
    a, f, norms = m.linear_attn, m.mlp, (m.input_layernorm, m.post_attention_layernorm)
    spans = (0, a.key_dim), (a.key_dim, a.key_dim), (2 * a.key_dim, a.value_dim)
    qkvo = *(Projection(a.in_proj_qkv, first, a.conv_dim, span=rows) for first, rows in spans), Projection(a.out_proj)
    z, beta, decay, gate = _each(a.in_proj_z, a.in_proj_b, a.in_proj_a, f.up_proj)
    layer = Layer(
        a, qkvo, a.head_v_dim, a.head_k_dim**-0.5, _mlp(f.gate_proj, f.act_fn, f.down_proj), norms, (0, 0, 0, 0)
    )
    recurrent = Recurrent(a.head_k_dim, a.conv1d, beta, decay, a.A_log, a.dt_bias, a.norm)
    return layer._replace(gate=gate, output_gate=z, recurrent=recurrent)


def _gpt2(m: Any) -> Layer:
    a, f = m.attn, m.mlp
    qkvo, dropouts = (
        (*_parts(a.c_attn, 3), Projection(a.c_proj)),
        _rates(a.attn_dropout, a.resid_dropout, 0.0, f.dropout),
    )
    return Layer(a, qkvo, a.head_dim, a.scaling, _mlp(f.c_fc, f.act, f.c_proj), (m.ln_1, m.ln_2), dropouts)


def _vit(m: Any) -> Layer:
    a, norms = m.attention, (m.layernorm_before, m.layernorm_after)
    dropouts = _rates(a.attention_dropout, m.dropout, 0.0, m.dropout)
    return Layer(a, _projections(a), a.head_dim, a.scaling, _fc_mlp(m.mlp), norms, dropouts)


def _dinov2(m: Any) -> Layer:
    a, gains = m.attention, (m.layer_scale1.lambda1, m.layer_scale2.lambda1)
    if hasattr(a, "output"):  # as in Transformers 5.17
        a, after = a.attention, a.output
        qkvo, size, drops = (
            _each(a.query, a.key, a.value, after.dense),
            a.attention_head_size,
            (a.dropout_prob, after.dropout),
        )
    else:
        qkvo, size, drops = _projections(a), a.head_dim, (a.attention_dropout, 0.0)
    layer = Layer(a, qkvo, size, a.scaling, _fc_mlp(m.mlp), (m.norm1, m.norm2), _rates(*drops, 0.0, 0.0), gains=gains)
    _without_stochastic_depth(m, m.drop_path)
    return layer


def _timm(m: Any) -> Layer:
    a, gains = m.attn, [None if type(scale) is nn.Identity else scale.gamma for scale in (m.ls1, m.ls2)]
    qkvo, dropouts = (*_parts(a.qkv, 3), Projection(a.proj)), _rates(a.attn_drop, a.proj_drop, m.mlp.drop1, m.mlp.drop2)
    layer = Layer(a, qkvo, a.head_dim, a.scale, _fc_mlp(m.mlp), (m.norm1, m.norm2), dropouts)
    layer = layer._replace(gains=(gains[0], gains[1]), head_norms=(_optional(a.q_norm), _optional(a.k_norm)))
    _without_stochastic_depth(m, m.drop_path1, m.drop_path2)
    return layer


def _clip(m: Any) -> Layer:
    a, norms = m.self_attn, (m.layer_norm1, m.layer_norm2)
    return Layer(a, _projections(a), a.head_dim, a.scale, _fc_mlp(m.mlp), norms, _rates(a.dropout, 0.0, 0.0, 0.0))


def _bart(m: Any) -> Layer:
    a, norms = m.self_attn, (m.self_attn_layer_norm, m.final_layer_norm)
    dropouts = _rates(a.dropout, m.dropout, m.activation_dropout, m.dropout)
    return Layer(a, _projections(a), a.head_dim, a.scaling, _fc_mlp(m), norms, dropouts, clamps_float16=True)


def _bart_decoder(m: Any) -> Layer:
    a = m.encoder_attn
    return _bart(m)._replace(
        cross=Cross(a, _projections(a), a.scaling, m.encoder_attn_layer_norm), clamps_float16=False
    )


def _wav2vec2(m: Any) -> Layer:
    a, f, norms = m.attention, m.feed_forward, (m.layer_norm, m.final_layer_norm)
    mlp = _mlp(f.intermediate_dense, f.intermediate_act_fn, f.output_dense)
    dropouts = _rates(a.dropout, m.dropout, f.intermediate_dropout, f.output_dropout)
    return Layer(a, _projections(a), a.head_dim, a.scaling, mlp, norms, dropouts)


def _t5(m: Any) -> Layer:
    first, second = (m.layer.get_submodule(index) for index in ("02" if m.is_decoder else "01"))
    a, f, norms = first.SelfAttention, second.DenseReluDense, (first.layer_norm, second.layer_norm)
    mlp, gate = _mlp(_either(f, "wi", "wi_0"), f.act, f.wo), Projection(f.wi_1) if hasattr(f, "wi_1") else None
    dropouts, beside = (
        _rates(a.dropout, first.dropout, f.dropout, second.dropout),
        [a.relative_attention_bias] if a.has_relative_attention_bias else [],
    )
    layer = Layer(a, _each(a.q, a.k, a.v, a.o), a.key_value_proj_dim, a.scaling, mlp, norms, dropouts, gate=gate)
    return layer._replace(clamps_float16=True, beside=tuple(beside))


def _t5_decoder(m: Any) -> Layer:
    a, norm = (m.layer.get_submodule(f"1.{name}") for name in ("EncDecAttention", "layer_norm"))
    return _t5(m)._replace(cross=Cross(a, _each(a.q, a.k, a.v, a.o), a.scaling, norm))


def _pytorch(m: Any) -> Layer:
    a, mlp = m.self_attn, _mlp(m.linear1, m.activation, m.linear2)
    if a.bias_k is not None or a.add_zero_attn:
        raise Undescribed("its attention has add_bias_kv or add_zero_attn")
    qkvo = *_parts(a, 3, "in_proj_weight", "in_proj_bias"), Projection(a.out_proj)
    dropouts = _rates(a.dropout, m.dropout1, m.dropout, m.dropout2)
    return Layer(a, qkvo, a.head_dim, a.head_dim**-0.5, mlp, (m.norm1, m.norm2), dropouts, m.norm_first)


Family = Callable[[Any], Layer]
_FAMILIES: dict[str, tuple[Family, ...]] = {
    "transformers.models.": (
        _bert,
        _esm,
        _albert,
        _distilbert,
        _mpnet,
        _modernbert,
        _gemma2,
        _vit,
        _dinov2,
        _clip,
        _bart,
        _wav2vec2,
        _t5,
    ),
    "timm.": (_timm,),
    "torch.nn.modules.transformer": (_pytorch,),
}


def _as_decoder(family: Family) -> Family:
    return lambda module: family(module)._replace(is_decoder=True)


# Decoders are listed by name, since a short trial cannot see what they do only at far positions or to large values.
_DECODERS = {
    f"transformers.models.{name}.modeling_{name}": _as_decoder(family)
    for family, names in {
        _llama: "llama mistral ministral qwen2 qwen3 gemma",
        _gemma2: "gemma2 gemma3",
        _phi3: "phi3",
        _qwen3_5: "qwen3_5",
        _gpt2: "gpt2",
        _t5_decoder: "t5 mt5",
        _bart_decoder: "bart mbart marian pegasus m2m_100 whisper",
    }.items()
    for name in names.split()
}


def is_pretrained(module: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(module, base)


def _is_a_decoders(module: nn.Module, attention: Any) -> bool:
    if isinstance(module, nn.TransformerDecoderLayer) or any(
        getattr(part, "is_decoder", False) for part in (module, attention)
    ):
        return True
    parameters = inspect.signature(module.forward).parameters
    return getattr(attention, "is_causal", False) and any(name in parameters for name in CACHE_KEYWORDS)


def family_of(module: nn.Module) -> Family | None:
    """The function that describes this layer. It may raise Undescribed.

    Only a known library's classes have one: in someone's own copy, a trial could miss what was changed.
    """
    home = original_class(module).__module__
    if home.startswith("transformers.") and release_refusal():
        return None
    if decoder := _DECODERS.get(home):
        with contextlib.suppress(AttributeError):
            layer = decoder(module)
            if layer.recurrent or _is_a_decoders(module, layer.attention):
                return decoder
    for family in next((families for library, families in _FAMILIES.items() if home.startswith(library)), ()):
        try:
            return None if _is_a_decoders(module, family(module).attention) else family
        except Undescribed:
            return None if _is_a_decoders(module, None) else family
        except AttributeError:
            continue
    return None


def is_decoder_layer(module: nn.Module) -> bool:
    return family_of(module) in _DECODERS.values()
