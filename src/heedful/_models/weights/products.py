"""x @ weight.T + bias on the CPU kernels, with its gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._cpu.products.choice import product_for
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.verdicts import ours_is_faster, size_class
from heedful._cpu.target import LANES, TARGET
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.memory import TENSORS
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._models.weights.kinds import DTYPES
from heedful._models.weights.matrices import PART_DTYPES, Packed
from heedful._ops import stand_in
from heedful._ops.transformer.cpu.plan import FEW_TOKENS, Division, linear_image, rounded_up
from heedful._ops.transformer.spec import Weights

_TIMED_TOKENS = 1, 16, 512
_BEYOND_CACHES = 1 << 22  # weights. Memory then sets a few tokens' time, and PyTorch may read them with one thread
_CLEAR_GAIN = 0.9  # alone, a linear layer gains nothing from fusing, so the product itself must be ahead


def _is_transposed(matrix: Tensor) -> bool:
    return matrix.stride(0) == 1 and matrix.stride(1) != 1


def computing_dtype(x: Any, dtype: torch.dtype, shape: Sequence[int], bias: Any) -> torch.dtype | None:
    """For a weight of this dtype and shape. None unless the kernels take these as PyTorch would."""
    if not (is_cpu_memory(x) and x.dtype in DTYPES and x.shape[-1:] == tuple(shape[1:])):
        return None
    if bias is not None and not (is_cpu_memory(bias) and bias.shape == tuple(shape[:1]) and bias.dtype == dtype):
        return None
    if x.numel() == 0 or torch.nn.functional.linear is not private.LINEAR or stand_in.observer_refusal():
        return None
    if arrays.is_autocasting(x):
        return torch.get_autocast_dtype("cpu")
    return dtype if x.dtype == dtype else None


def multiply(product: str, x: Tensor, weight: Tensor | Packed, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """All are plain memory on the CPU, of sizes that fit, and not empty. The result has this dtype."""
    rows = x.reshape(-1, x.shape[-1])
    (tokens, dim), outputs, bias_name = rows.shape, weight.shape[0], None if bias is None else "bias"
    if isinstance(weight, Packed):
        columns = "columns" if weight.form.has_columns else None
        weights = Weights(outputs, dim, "values", "scales", bias_name, run_bytes=weight.form.run_bytes, columns=columns)
        words, dtypes = weight.words(), [PART_DTYPES[part] for part in weight.parts]
    else:
        stored = weight.T if (is_transposed := _is_transposed(weight)) else weight.detach()  # which holds its memory
        words, dtypes = [private.address_to_read(stored), *stored.stride()], [arrays.dtype_name(stored)]
        weights = Weights(outputs, dim, "weight", None, bias_name, 0, is_transposed, stored.stride(1) == 1, dtypes[0])
    if bias is not None:
        bias = bias.detach()
        words, dtypes = [*words, private.address_to_read(bias), *bias.stride()], [*dtypes, arrays.dtype_name(bias)]
    x_is_transposed = _is_transposed(rows)
    out, address = TENSORS.allocate(result((*x.shape[:-1], outputs), arrays.DTYPE_NAMES[dtype]))
    is_few = tokens <= FEW_TOKENS and not x_is_transposed and (product != "bfloat16" or weights.dtype == product)
    division = Division(tokens if is_few else rounded_up(tokens), TENSORS.threads(), product, is_few)
    image = linear_image(division, weights, x_is_transposed, (arrays.dtype_name(x), arrays.DTYPE_NAMES[dtype], *dtypes))
    with arrays.labelled("linear"):
        TENSORS.run_frame(
            image, [tokens, *TENSORS.place_of(rows.T if x_is_transposed else rows), address, outputs, 1, *words]
        )
    return out


class _PackedLinear(torch.autograd.Function):
    """Gradients pass through it, to an adapter or a bias."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Packed, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.weight = weight
        return multiply("int8", x, weight, bias, dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        for_x, _, for_bias, _ = ctx.needs_input_grad
        d_x = d_out @ ctx.weight.unpacked(d_out.dtype) if for_x else None
        return d_x, None, d_out.reshape(-1, d_out.shape[-1]).sum(0) if for_bias else None, None


def by_packed(x: Tensor, weight: Packed, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if any(arrays.requires_gradient(each) for each in (x, bias) if each is not None):
        return _PackedLinear.apply(x, weight, bias, dtype)
    return multiply("int8", x, weight, bias, dtype)


class Linear(torch.autograd.Function):
    """`dtype` is the result's: the weight's, or autocast's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        for_x, for_weight, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.shapes, ctx.dtypes = (x.shape, weight.shape), (x.dtype, weight.dtype)
        return multiply(product_for(arrays.DTYPE_NAMES[dtype]), x, weight, bias, dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        d_rows, product = d_out.reshape(-1, d_out.shape[-1]), product_for(arrays.dtype_name(d_out))
        # Since the forward pass, a saved tensor may have been offloaded or given other data.
        are_plain = is_cpu_memory(d_rows) and all(
            saved is None or (is_cpu_memory(saved) and (saved.shape, saved.dtype) == kind)
            for saved, kind in zip((x, weight), zip(ctx.shapes, ctx.dtypes, strict=True), strict=True)
        )
        is_ours = are_plain and not (torch.is_grad_enabled() or arrays.is_traced() or arrays.under_forward_mode())

        def times(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
            return multiply(product, left, right.T, None, dtype) if is_ours else left @ right.to(left.dtype)

        d_x = times(d_rows, weight, ctx.dtypes[0]).view(ctx.shapes[0]) if for_x else None
        d_weight = times(d_rows.T, x.reshape(-1, x.shape[-1]), ctx.dtypes[1]) if for_weight else None
        return d_x, d_weight, d_rows.sum(0) if for_bias else None, None


@functools.cache
def is_faster(dtype: torch.dtype, threads: int, tokens: int, share: float = _CLEAR_GAIN) -> bool:
    """Whether our product takes at most this share of PyTorch's time."""
    x, weight = (
        torch.full((rows, 512), 0.01, dtype=dtype, device="cpu") for rows in (tokens, 1024 if tokens > 1 else 8192)
    )
    name = arrays.dtype_name(x)
    runs = lambda: multiply(product_for(name), x, weight, None, dtype), lambda: private.LINEAR(x, weight)
    with torch.autocast("cpu", enabled=False):
        question = f"linear-{name}-{threads}-threads-{tokens}-tokens-within-{share}-{torch.__version__}"
        return ours_is_faster(question, runs, share)


def products_are_faster(dtype: torch.dtype, tokens: int, weight: Tensor, trains: bool) -> bool:
    """Than PyTorch's. That depends on the processor, and on whether the tokens are few."""
    one, some, many = _TIMED_TOKENS
    if tokens < some:
        streams = not trains and weight.dtype == dtype and 1 in weight.stride() and weight.shape[1] % (2 * LANES) == 0
        return streams and (weight.numel() >= _BEYOND_CACHES or is_faster(dtype, TENSORS.threads(), one))
    fewer = size_class(tokens) if TARGET.is_apple_silicon else some
    return is_faster(dtype, TENSORS.threads(), fewer if tokens < many // 4 else many)
