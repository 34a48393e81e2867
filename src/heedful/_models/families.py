"""One description of an encoder layer, and how to read it from each family's modules."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from heedful._models.patches import original_class
from heedful._ops.stand_in import is_plain_weight

NOT_PLAIN = "its weights are not plain dense memory"


class Undescribed(Exception):
    """The layer has a feature that a `Layer` cannot express. The message is a reason for the report."""


class Affine(NamedTuple):
    """Stands for an `nn.Linear`."""

    weight: Tensor
    bias: Tensor | None


class Layer(NamedTuple):
    """x += gain * attention(x), then x += gain * mlp(x), each with a norm before it or after it."""

    attention: Any  # the module, whose flags and config tell how it attends
    qkvo: tuple[Any, Any, Any, Any]
    head_dim: int
    scale: float
    mlp: tuple[Any, Callable[[Tensor], Tensor], Any]  # up, the activation, down
    norms: tuple[Any, Any]
    pre_norm: bool
    dropouts: tuple[float, float, float, float]  # of the weights, the attention's output, the MLP's middle, its output
    gate: Any = None  # a second way up, which multiplies the activation
    gains: tuple[Tensor | None, Tensor | None] = (None, None)
    clamps_float16: bool = False


def _rate(dropout: Any) -> float:
    return 0.0 if type(dropout) is nn.Identity else dropout.p


def _projections(attention: Any) -> Any:
    out = attention.out_proj if hasattr(attention, "out_proj") else attention.o_proj
    return attention.q_proj, attention.k_proj, attention.v_proj, out


def _mlp(mlp: Any) -> Any:
    return mlp.fc1, mlp.activation_fn if hasattr(mlp, "activation_fn") else mlp.activation, mlp.fc2


def _bert(m: Any) -> Layer:
    a, after = m.attention.self, m.attention.output
    mlp, norms = (
        (m.intermediate.dense, m.intermediate.intermediate_act_fn, m.output.dense),
        (after.LayerNorm, m.output.LayerNorm),
    )
    dropouts = _rate(a.dropout), _rate(after.dropout), 0.0, _rate(m.output.dropout)
    return Layer(
        a, (a.query, a.key, a.value, after.dense), a.attention_head_size, a.scaling, mlp, norms, False, dropouts
    )


def _distilbert(m: Any) -> Layer:
    a, mlp, norms = m.attention, (m.ffn.lin1, m.ffn.activation, m.ffn.lin2), (m.sa_layer_norm, m.output_layer_norm)
    dropouts = _rate(a.dropout), 0.0, 0.0, _rate(m.ffn.dropout)
    return Layer(
        a, (a.q_lin, a.k_lin, a.v_lin, a.out_lin), a.attention_head_size, a.scaling, mlp, norms, False, dropouts
    )


def _mpnet(m: Any) -> Layer:
    a, norms = m.attention.attn, (m.attention.LayerNorm, m.output.LayerNorm)
    mlp, size = (m.intermediate.dense, m.intermediate.intermediate_act_fn, m.output.dense), a.attention_head_size
    dropouts = _rate(a.dropout), _rate(m.attention.dropout), 0.0, _rate(m.output.dropout)
    return Layer(a, (a.q, a.k, a.v, a.o), size, size**-0.5, mlp, norms, False, dropouts)


def _vit(m: Any) -> Layer:
    a, norms = m.attention, (m.layernorm_before, m.layernorm_after)
    dropouts = a.attention_dropout, _rate(m.dropout), 0.0, _rate(m.dropout)
    return Layer(a, _projections(a), a.head_dim, a.scaling, _mlp(m.mlp), norms, True, dropouts)


def _dinov2(m: Any) -> Layer:
    if m.training and not isinstance(m.drop_path, nn.Identity):
        raise Undescribed("it trains with stochastic depth")
    a, gains = m.attention, (m.layer_scale1.lambda1, m.layer_scale2.lambda1)
    if hasattr(a, "output"):  # as in Transformers 5.17
        a, after = a.attention, a.output
        qkvo, size, drops = (
            (a.query, a.key, a.value, after.dense),
            a.attention_head_size,
            (a.dropout_prob, _rate(after.dropout)),
        )
    else:
        qkvo, size, drops = _projections(a), a.head_dim, (a.attention_dropout, 0.0)
    return Layer(a, qkvo, size, a.scaling, _mlp(m.mlp), (m.norm1, m.norm2), True, (*drops, 0.0, 0.0), gains=gains)


def _clip(m: Any) -> Layer:
    a, norms = m.self_attn, (m.layer_norm1, m.layer_norm2)
    return Layer(a, _projections(a), a.head_dim, a.scale, _mlp(m.mlp), norms, True, (a.dropout, 0.0, 0.0, 0.0))


def _bart(m: Any) -> Layer:
    a, norms = m.self_attn, (m.self_attn_layer_norm, m.final_layer_norm)
    dropouts = a.dropout, m.dropout, m.activation_dropout, m.dropout
    return Layer(a, _projections(a), a.head_dim, a.scaling, _mlp(m), norms, False, dropouts, clamps_float16=True)


def _whisper(m: Any) -> Layer:
    return _bart(m)._replace(pre_norm=True)


def _t5(m: Any) -> Layer:
    first, second = m.layer[0], m.layer[1]
    a, f, norms = first.SelfAttention, second.DenseReluDense, (first.layer_norm, second.layer_norm)
    up, gate = (f.wi, None) if hasattr(f, "wi") else (f.wi_0, f.wi_1)
    dropouts, qkvo = (a.dropout, _rate(first.dropout), _rate(f.dropout), _rate(second.dropout)), (a.q, a.k, a.v, a.o)
    return Layer(
        a, qkvo, a.key_value_proj_dim, a.scaling, (up, f.act, f.wo), norms, True, dropouts, gate, clamps_float16=True
    )


def _pytorch(m: Any) -> Layer:
    a, mlp = m.self_attn, (m.linear1, m.activation, m.linear2)
    if a.bias_k is not None or a.add_zero_attn:
        raise Undescribed("its attention has add_bias_kv or add_zero_attn")
    if not is_plain_weight(a.in_proj_weight):  # it cannot even be cut in three
        raise Undescribed(NOT_PLAIN)
    biases = [None] * 3 if a.in_proj_bias is None else a.in_proj_bias.chunk(3)
    q, k, v = map(Affine, a.in_proj_weight.chunk(3), biases)
    dropouts = a.dropout, _rate(m.dropout1), _rate(m.dropout), _rate(m.dropout2)
    return Layer(
        a, (q, k, v, a.out_proj), a.head_dim, a.head_dim**-0.5, mlp, (m.norm1, m.norm2), m.norm_first, dropouts
    )


_FAMILIES = {
    "BertLayer": _bert,
    "RobertaLayer": _bert,
    "XLMRobertaLayer": _bert,
    "TransformerBlock": _distilbert,
    "MPNetLayer": _mpnet,
    "ViTLayer": _vit,
    "Dinov2Layer": _dinov2,
    "CLIPEncoderLayer": _clip,
    "BartEncoderLayer": _bart,
    "WhisperEncoderLayer": _whisper,
    "T5Block": _t5,
    "TransformerEncoderLayer": _pytorch,
}


def is_pretrained(module: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(module, base)


def family_of(module: nn.Module) -> Callable[[Any], Layer] | None:
    """The function that describes this encoder layer. It raises Undescribed, or AttributeError for a missing part."""
    kind = original_class(module)
    known = kind.__module__.startswith(("transformers.models.", "torch.nn."))
    return _FAMILIES.get(kind.__name__) if known and not getattr(module, "is_decoder", False) else None
