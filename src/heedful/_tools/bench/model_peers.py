"""Other ways to run a BERT-like encoder on a padded batch. Each returns a function that gives its hidden states."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from heedful._tools.bench import peers

Encode = Callable[[], Tensor]
_SORTED_BATCHES = 4


def sorted_by_length(model: Any, ids: Tensor, mask: Tensor) -> Encode:
    def encode() -> Tensor:
        lengths, states = mask.sum(1), torch.zeros(*ids.shape, model.config.hidden_size)
        for rows in lengths.argsort().chunk(_SORTED_BATCHES):
            longest = int(lengths[rows].max())
            states[rows, :longest] = model(ids[rows, :longest], mask[rows, :longest])[0]
        return states

    return encode


def nested_encoder(model: Any, ids: Tensor, mask: Tensor) -> Encode:
    """PyTorch's own fused encoder, which is what BetterTransformer ran, with the model's weights."""
    config = model.config
    sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
    layer = nn.TransformerEncoderLayer(
        *sizes, activation="gelu", layer_norm_eps=config.layer_norm_eps, batch_first=True
    )
    encoder = nn.TransformerEncoder(layer, config.num_hidden_layers).eval()
    for target, source in zip(encoder.layers, model.encoder.layer, strict=True):
        qkv, after = (
            [getattr(source.attention.self, name) for name in ("query", "key", "value")],
            source.attention.output,
        )
        target.self_attn.in_proj_weight = nn.Parameter(torch.cat([linear.weight for linear in qkv]))
        target.self_attn.in_proj_bias = nn.Parameter(torch.cat([linear.bias for linear in qkv]))
        target.self_attn.out_proj, target.norm1, target.norm2 = after.dense, after.LayerNorm, source.output.LayerNorm
        target.linear1, target.linear2 = source.intermediate.dense, source.output.dense

    def encode() -> Tensor:
        states = encoder(model.embeddings(ids), src_key_padding_mask=None if mask.all() else mask == 0)
        return nn.functional.pad(states, (0, 0, 0, ids.shape[1] - states.shape[1]))

    return encode


class Traceable(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(ids, mask)[0]


def exported(model: Any, ids: Tensor, mask: Tensor, any_shape: bool = False) -> bytes:
    """As ONNX. With the batch's own shape fixed, a runtime can plan best."""
    axes = {name: {0: "batch", 1: "length"} for name in ("ids", "mask")} if any_shape else None
    file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Traceable(model).eval(), (ids, mask), file, input_names=["ids", "mask"], dynamic_axes=axes, dynamo=False
        )
    return file.getvalue()


def onnx_runtime(onnx: bytes, ids: Tensor, mask: Tensor) -> Encode:
    session = peers.onnx_session(onnx)
    return lambda: torch.from_numpy(session.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})[0])


def openvino(onnx: bytes, ids: Tensor, mask: Tensor) -> Encode:
    request = peers.openvino_compiled(peers.import_openvino().Core().read_model(onnx)).create_infer_request()
    return lambda: torch.from_numpy(request.infer({"ids": ids.numpy(), "mask": mask.numpy()}, share_outputs=True)[0])
