"""Other implementations of exact attention, each with its best settings and inputs in the layout that it likes."""

import os
import sys
from typing import Any

import torch
from torch import Tensor

from heedful._tools.bench.case import Contender, imported


def sdpa_with_heads_as_queries(q: Tensor, k: Tensor, v: Tensor) -> Contender:
    """For one query, a group's heads can stand in as queries, so that SDPA reads the cache only once."""
    folded = q.reshape(*k.shape[:2], -1, q.shape[-1])
    return Contender(lambda: (torch.nn.functional.scaled_dot_product_attention(folded, k, v).reshape(q.shape),))


def flex_window(q: Tensor, k: Tensor, v: Tensor, window: int) -> Contender:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < window)

    blocks = create_block_mask(visible, None, None, q.shape[-2], k.shape[-2], device="cpu")
    compiled: Any = torch.compile(flex_attention)
    return Contender(lambda: (compiled(q, k, v, block_mask=blocks),))


def onnx_session(model: bytes | str) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # a benchmark should send nothing anywhere
    runtime = imported("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, leave the cores to the others
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def import_openvino() -> Any:
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)  # importing OpenVINO would else report that over the network
    return imported("openvino")


def openvino_compiled(model: Any, in_float32: bool = True) -> Any:
    """Left to itself, it computes in bfloat16 where the processor can."""
    settings = {"PERFORMANCE_HINT": "LATENCY"} | ({"INFERENCE_PRECISION_HINT": "f32"} if in_float32 else {})
    return (
        import_openvino()
        .Core()
        .compile_model(model, "CPU", {**settings, "INFERENCE_NUM_THREADS": torch.get_num_threads()})
    )


def onnx_runtime(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Contender:
    onnx = imported("onnx")
    heads, length = q.shape[1:3]
    inputs = {name: x.transpose(1, 2).flatten(2).contiguous().numpy() for name, x in zip("qkv", (q, k, v), strict=True)}
    make, float32, shape = onnx.helper, onnx.TensorProto.FLOAT, inputs["q"].shape
    ports = [make.make_tensor_value_info(name, float32, shape) for name in "qkvo"]
    if causal:  # only this operator's causal path is fused
        inputs |= {"last": torch.full((len(q),), length - 1).int().numpy(), "total": torch.tensor(length).int().numpy()}
        ports[3:3] = [
            make.make_tensor_value_info(n, onnx.TensorProto.INT32, inputs[n].shape) for n in ("last", "total")
        ]
        names = [*"qkv", "", "", "last", "total"], ["o", "cached_k", "cached_v"]
        node = make.make_node(
            "GroupQueryAttention", *names, domain="com.microsoft", num_heads=heads, kv_num_heads=heads
        )
    else:
        node = make.make_node("MultiHeadAttention", [*"qkv"], ["o"], domain="com.microsoft", num_heads=heads)
    opsets = [make.make_opsetid("", 17), make.make_opsetid("com.microsoft", 1)]
    model = make.make_model(
        make.make_graph([node], "attention", ports[:-1], ports[-1:]), opset_imports=opsets, ir_version=9
    )

    session = onnx_session(model.SerializeToString())

    def run() -> list[Any]:
        return session.run(["o"], inputs)

    return Contender(run, lambda: (torch.from_numpy(run()[0]).unflatten(2, (heads, -1)).transpose(1, 2),), True)


def openvino(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Contender:
    ov, ops = import_openvino(), imported("openvino.opset13")
    ports = [ops.parameter(list(x.shape), ov.Type.f32) for x in (q, k, v)]
    compiled = openvino_compiled(ov.Model([ops.scaled_dot_product_attention(*ports, causal=causal)], ports))
    request, inputs = compiled.create_infer_request(), [x.numpy() for x in (q, k, v)]
    return Contender(
        lambda: (torch.from_numpy(request.infer(inputs, share_inputs=True, share_outputs=True)[0]),), own_allocator=True
    )
