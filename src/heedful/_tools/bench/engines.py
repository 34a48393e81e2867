"""The engines that people deploy an encoder on, each with its own int8. A function here sets one up for any batch."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from heedful._tools.bench import ctranslate, peers
from heedful._tools.bench.case import imported, quietly

Batch = tuple[Tensor, Tensor]  # the tokens and their mask
Engine = Callable[[Tensor, Tensor], Tensor]  # from those to the hidden states
_EXTRA = "heedful[engines]"


def _feed(ids: Tensor, mask: Tensor) -> dict[str, Any]:
    return {"ids": ids.numpy(), "mask": mask.numpy()}


def _on_openvino(model: Any) -> Engine:
    request = peers.openvino_compiled(model, in_float32=False).create_infer_request()
    return lambda ids, mask: torch.from_numpy(request.infer(_feed(ids, mask), share_outputs=True)[0])


def _openvino_model(traceable: torch.nn.Module, example: Batch, any_shape: bool = True) -> Any:
    """Straight from PyTorch, which keeps each attention one operator."""
    shape = [-1, -1] if any_shape else list(example[0].shape)
    with quietly():
        return peers.import_openvino().convert_model(traceable, example_input=example, input=[shape, shape])


def openvino(traceable: torch.nn.Module, example: Batch, any_shape: bool = True) -> Engine:
    return _on_openvino(_openvino_model(traceable, example, any_shape))


def openvino_int8(traceable: torch.nn.Module, calibration: Sequence[Batch]) -> Engine:
    os.environ.setdefault("NNCF_CI", "1")  # no telemetry
    model = _openvino_model(traceable, calibration[0])
    with quietly():
        nncf = imported("nncf", _EXTRA)
        samples = nncf.Dataset([_feed(*batch) for batch in calibration])
        return _on_openvino(
            nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration))
        )


def onnx_runtime_int8(onnx: bytes, config: Any) -> Engine:
    """After its optimiser for transformers, with dynamic quantisation."""
    with tempfile.TemporaryDirectory() as folder, quietly():
        plain, fused, quantized = (str(Path(folder, name)) for name in ("plain", "fused", "int8"))
        Path(plain).write_bytes(onnx)
        sizes = {"num_heads": config.num_attention_heads, "hidden_size": config.hidden_size}
        imported("onnxruntime.transformers.optimizer").optimize_model(
            plain, "bert", opt_level=0, **sizes
        ).save_model_to_file(fused)
        defaults = {"DefaultTensorType": imported("onnx").TensorProto.FLOAT}
        imported("onnxruntime.quantization").quantize_dynamic(
            fused, quantized, per_channel=True, extra_options=defaults
        )
        session = peers.onnx_session(Path(quantized).read_bytes())
    return lambda ids, mask: torch.from_numpy(session.run(None, _feed(ids, mask))[0])


def ctranslate2_int8(checkpoint: str) -> Engine:
    """Each position gets the mean of the states, since that is all that is read, and is quick to send back."""
    call = ctranslate.started(checkpoint, "Encoder")

    def encode(ids: Tensor, mask: Tensor) -> Tensor:
        sequences = [row[:length] for row, length in zip(ids.tolist(), mask.sum(1).tolist(), strict=True)]
        return torch.from_numpy(call(ctranslate.mean_states, sequences))[:, None].expand(*ids.shape, -1)

    return encode
