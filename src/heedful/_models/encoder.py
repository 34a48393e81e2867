"""Running a described encoder layer on packed tokens, with our kernels or with PyTorch's own products."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from heedful._cpu.runtime.verdicts import ours_is_faster
from heedful._cpu.target import PANEL
from heedful._frameworks.torch import arrays
from heedful._frameworks.torch.memory import TENSORS
from heedful._models.families import Affine, Layer
from heedful._models.packing import Packing
from heedful._ops.encoder.cpu.plan import ACTIVATIONS, HEAD, TAIL, LayerSizes, plan_half

_ACTIVATION_NAMES: dict[Any, str] = {
    functional.relu: "relu",
    functional.gelu: "gelu",
    functional.silu: "silu",
    "ReLU": "relu",
    **dict.fromkeys(("GELU", "GELUActivation"), "gelu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation"), "gelu_tanh"),
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    "QuickGELUActivation": "quick_gelu",
}
_FEWEST_TOKENS = 16


def _activation_name(activation: Any) -> str | None:
    if getattr(activation, "approximate", None) == "tanh":
        return "gelu_tanh"
    return _ACTIVATION_NAMES.get(type(activation).__name__ if isinstance(activation, nn.Module) else activation)


def with_pytorch(layer: Layer, x: Tensor, packing: Packing, bias: Tensor | None, training: bool) -> Tensor:
    def project(linear: Any, rows: Tensor) -> Tensor:
        return functional.linear(rows, linear.weight, linear.bias)

    def drop(rows: Tensor, index: int) -> Tensor:
        return functional.dropout(rows, layer.dropouts[index]) if training and layer.dropouts[index] else rows

    def attend(rows: Tensor) -> Tensor:
        q, k, v = (project(linear, rows).unflatten(1, (-1, layer.head_dim)) for linear in layer.qkvo[:3])
        out = packing.attend(q, k, v, bias, scale=layer.scale, dropout=layer.dropouts[0] if training else 0.0)
        return drop(project(layer.qkvo[3], out.flatten(1)), 1)

    def mlp(rows: Tensor) -> Tensor:
        up, activation, down = layer.mlp
        hidden = activation(project(up, rows))
        return drop(project(down, drop(hidden if layer.gate is None else hidden * project(layer.gate, rows), 2)), 3)

    rows = packing.pack(x)
    for branch, norm, gain in zip((attend, mlp), layer.norms, layer.gains, strict=True):
        change = branch(norm(rows) if layer.pre_norm else rows)
        rows = rows + (change if gain is None else change * gain)
        rows = rows if layer.pre_norm else norm(rows)
    return packing.pad(rows)


def kernel_refusal(layer: Layer) -> str | None:
    """Why this layer's products are PyTorch's even in inference, or None if the kernels serve it."""
    weight = layer.qkvo[0].weight
    if not weight.is_cpu or weight.dtype != torch.float32:
        return f"its weights are {arrays.dtype_name(weight)} on {weight.device.type}, not float32 on the CPU"
    if _activation_name(layer.mlp[1]) is None:
        return "the kernels lack its activation"
    if {type(norm).__name__ for norm in layer.norms} not in ({"LayerNorm"}, {"T5LayerNorm"}):
        return "the kernels lack its norms"
    return None


def _kernel_inputs(layer: Layer, x: Tensor, tokens: int) -> tuple[LayerSizes, dict[str, Any]] | None:
    """The job and its weights, or None if the kernels cannot serve. They check no size, so this does."""
    if kernel_refusal(layer):
        return None
    (up, activation, down), dim = layer.mlp, x.shape[-1]
    inner, hidden = len(layer.qkvo[0].weight), len(up.weight)
    parts = dict(zip("qkv", layer.qkvo, strict=False), o=layer.qkvo[3], up=up, gate=layer.gate, down=down)
    parts |= {"first_norm": layer.norms[0], "second_norm": layer.norms[1]}
    shapes: dict[str, tuple[int, ...]] = {**dict.fromkeys("qkv", (inner, dim)), "o": (dim, inner)}
    shapes |= {"up": (hidden, dim), "gate": (hidden, dim), "down": (dim, hidden)}
    wanted: list[tuple[str, Any, Any]] = [
        (key, gain, (dim,)) for key, gain in zip(("first_gain", "second_gain"), layer.gains, strict=True)
    ]
    for key, part in parts.items():
        if part is not None:
            shape = shapes.get(key, (dim,))
            wanted += (key, part.weight, shape), (f"{key}_bias", getattr(part, "bias", None), shape[:1])
    for _, tensor, shape in [*wanted, ("x", x, x.shape)]:
        if tensor is not None and (
            tensor.shape != shape
            or tensor.dtype != torch.float32
            or not (tensor.is_cpu and arrays.holds_its_values(tensor))
            or arrays.requires_gradient(tensor)
        ):
            return None
    centered, code = isinstance(layer.norms[0], nn.LayerNorm), ACTIVATIONS.index(str(_activation_name(activation)))
    first, second = (norm.eps if centered else norm.variance_epsilon for norm in layer.norms)
    job = LayerSizes(tokens, dim, inner, hidden, code, layer.pre_norm, centered, first, second)
    return job, {key: tensor for key, tensor, _ in wanted if tensor is not None}


def _with_kernels(
    layer: Layer, x: Tensor, packing: Packing, bias: Tensor | None, job: LayerSizes, weights: dict[str, Any]
) -> Tensor:
    inputs = {**weights, "x": x.flatten(0, 1)} | ({} if packing.places is None else {"places": packing.places})
    with arrays.labelled(HEAD.name):
        qkv = TENSORS.launch(plan_half, inputs, HEAD, job)["out"]
    q, k, v = qkv.view(job.tokens, 3, -1, layer.head_dim).unbind(1)
    attended = packing.attend(q, k, v, bias, scale=layer.scale).flatten(1)
    del qkv, q, k, v
    with arrays.labelled(TAIL.name):
        return TENSORS.launch(plan_half, {**inputs, "attended": attended}, TAIL, job)["out"].view(x.shape)


@functools.cache
def kernels_are_faster(threads: int, tokens: int) -> bool:
    """For a small layer. Which library multiplies faster depends on the processor.

    It also depends on the tokens: our threads share those out, so with few of them, some have no work.
    """
    placed: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
    square, up, down = (
        Affine(torch.full(shape, 0.01, **placed), None) for shape in ((384, 384), (768, 384), (384, 768))
    )
    norm, x = (
        nn.LayerNorm(384, elementwise_affine=False),
        torch.ones(tokens // _FEWEST_TOKENS, _FEWEST_TOKENS, 384, **placed),
    )
    layer = Layer(
        None, (square, square, square, square), 64, 1.0, (up, functional.gelu, down), (norm, norm), False, (0, 0, 0, 0)
    )
    packing = Packing(len(x), _FEWEST_TOKENS, None, False)
    inputs = _kernel_inputs(layer, x, packing.tokens)
    assert inputs is not None
    runs = lambda: _with_kernels(layer, x, packing, None, *inputs), lambda: with_pytorch(layer, x, packing, None, False)
    return ours_is_faster(f"encoder-{threads}-threads-{tokens}-tokens-{torch.__version__}", runs)


def run_layer(layer: Layer, x: Tensor, packing: Packing, bias: Tensor | None, training: bool) -> Tensor:
    """x and the result are padded, (batch, length, dim). The kernels read and write only the packed tokens' rows."""
    with arrays.labelled("layer" if packing.places is None else "packed_layer"):
        return _run_the_faster_way(layer, x, packing, bias, training)


def _run_the_faster_way(layer: Layer, x: Tensor, packing: Packing, bias: Tensor | None, training: bool) -> Tensor:
    threads = TENSORS.threads()
    timed_tokens = _FEWEST_TOKENS * (8 * threads if packing.tokens >= PANEL * threads else 1)
    if not (training and any(layer.dropouts)) and not arrays.is_autocasting(x):
        inputs = _kernel_inputs(layer, x, packing.tokens)
        if (
            inputs
            and not (bias is not None and arrays.requires_gradient(bias))
            and kernels_are_faster(threads, timed_tokens)
        ):
            return _with_kernels(layer, x, packing, bias, *inputs)
    return with_pytorch(layer, x, packing, bias, training)
