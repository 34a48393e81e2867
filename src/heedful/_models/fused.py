"""Described layers on the CPU kernels: binding their weights once, and launching any number of them together."""

import copy
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from heedful._core.checks import broadcasts_to
from heedful._cpu.runtime.layouts import result
from heedful._cpu.runtime.programs import Image, Launch
from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.memory import TENSORS
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._models.int8 import Int8Copy, int8_copy
from heedful._models.layer import NOT_PLAIN, Layer, Projection, Undescribed
from heedful._models.packing import Context
from heedful._models.trials import activation_of, norm_of
from heedful._models.unfused import is_adapted
from heedful._ops.encoder.cpu.plan import Division, rounded_up
from heedful._ops.encoder.cpu.stack import Batch, StackedLayer, layer_kind, stack_image
from heedful._ops.encoder.spec import Half, LayerSpec, Norm, Weights, Widths

DTYPES = torch.float32, torch.bfloat16, torch.float16
_layout_of = operator.attrgetter("shape", "dtype")


def _fingerprint(weights: Sequence[Tensor]) -> list[Any]:
    """It changes if one of them is cast, moved, given other data or offloaded."""
    sizes = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, weights))
    return [*map(Tensor.data_ptr, weights), *map(Tensor.stride, weights), *map(_layout_of, weights), *sizes]


class BoundLayer:
    """A layer's spec and its arrays' places. The kernels check no size, so this does. It raises Undescribed."""

    def __init__(self, layer: Layer, is_int8: bool) -> None:
        self._arrays: dict[str, Tensor] = {}
        self._copies: dict[Int8Copy, Tensor] = {}
        self._is_int8, self.weights = is_int8, list({id(x): x for x in layer.weights()}.values())
        self.dtype = layer.qkvo[0].weight.dtype
        if any(map(is_adapted, layer.projections)):
            raise Undescribed("it has adapters")
        if not layer.qkvo[0].weight.is_cpu:
            raise Undescribed(f"its weights are on {layer.qkvo[0].weight.device.type}, not the CPU")
        if not all(is_cpu_memory(x) and x.dtype in DTYPES for x in self.weights):
            raise Undescribed(NOT_PLAIN)
        spec = self._spec(layer)
        self._read_in_place = [x for x in self.weights if any(x is each for each in self._arrays.values())]
        self._fingerprint = _fingerprint(self._read_in_place)
        self.kind = layer_kind(spec, tuple((name, arrays.dtype_name(x), x.ndim) for name, x in self._arrays.items()))
        self.frame = [word for x in self._arrays.values() for word in TENSORS.place_of(x)]

    def _array(self, tensor: Tensor | None, *shape: int) -> str | None:
        if tensor is None:
            return None
        if tensor.shape != shape or 0 in shape:
            raise Undescribed("its weights' shapes do not fit together")
        name = next((name for name, x in self._arrays.items() if x is tensor), f"w{len(self._arrays)}")
        self._arrays[name] = tensor
        return name

    def _linear(self, projection: Projection, rows: int, columns: int) -> Weights:
        weight, whole, first_row = projection.weight, rows * projection.parts, rows * projection.part
        bias = self._array(projection.bias, whole)
        if weight.shape != (whole, columns) or not self._is_int8:
            return Weights(rows, first_row, self._array(weight, whole, columns), None, bias)
        int8 = int8_copy(projection.module, projection.weight_name)
        self._copies[int8] = weight
        return Weights(
            rows, first_row, self._array(int8.values, *int8.values.shape), self._array(int8.scales, whole), bias
        )

    def _norm(self, module: nn.Module | None, size: int) -> Norm:
        if module is None:
            return Norm()
        if (norm := norm_of(module, size)) is None:
            raise Undescribed("the kernels lack its norms")
        weight, bias = (self._array(getattr(module, name, None), size) for name in ("weight", "bias"))
        return norm._replace(weight=weight, bias=bias)

    def _spec(self, layer: Layer) -> LayerSpec:
        (q, k, v, o), (up, activation, down), head_dim = layer.qkvo, layer.mlp, layer.head_dim
        dim, heads, kv_heads, hidden = q.weight.shape[-1], q.rows // head_dim, k.rows // head_dim, up.rows
        if kv_heads == 0 or heads % kv_heads or (layer.is_rotary and head_dim % 2):
            raise Undescribed("its weights' shapes do not fit together")
        if (code := activation_of(activation)) is None:
            raise Undescribed("the kernels lack its activation")

        def half(index: int) -> Half:
            norm, gain = self._norm(layer.norms[index], dim), self._array(layer.gains[index], dim)
            before, after = (norm, Norm()) if layer.pre_norm else (Norm(), norm)
            return Half(before, self._norm(layer.branch_norms[index], dim), gain, after)

        qkv = [self._linear(each, count * head_dim, dim) for each, count in ((q, heads), (k, kv_heads), (v, kv_heads))]
        return LayerSpec(
            sizes=Widths(dim, heads, kv_heads, head_dim, hidden),
            halves=(half(0), half(1)),
            qkvo=(*qkv, self._linear(o, dim, heads * head_dim)),
            head_norms=(self._norm(layer.head_norms[0], head_dim), self._norm(layer.head_norms[1], head_dim)),
            scale=float(layer.scale),
            up=self._linear(up, hidden, dim),
            gate=Weights() if layer.gate is None else self._linear(layer.gate, hidden, dim),
            down=self._linear(down, dim, hidden),
            activation=code,
        )

    def is_current(self) -> bool:
        is_same = self._fingerprint == _fingerprint(self._read_in_place)
        return is_same and all(map(Int8Copy.is_of, self._copies, self._copies.values()))

    def takes(self, x: Tensor, context: Context) -> bool:
        """Whether the call's own tensors fit."""
        (batch, length, dim), sizes = x.shape, self.kind.spec.sizes
        given: list[tuple[Tensor, tuple[int, ...]]] = [
            (table, (batch, length, sizes.head_dim)) for table in context.rotary or ()
        ]
        if context.bias is not None:
            given.append((context.bias, (batch, sizes.heads, length, length)))
        for tensor, shape in given:
            if not (is_cpu_memory(tensor) and tensor.dtype in DTYPES and broadcasts_to(tensor.shape, shape)):
                return False
        if torch.is_grad_enabled() and any(each.requires_grad for each in (x, *self.weights, *(t for t, _ in given))):
            return False
        is_one_dtype = context.rotary is None or context.rotary[0].dtype == context.rotary[1].dtype
        return x.is_cpu and x.dtype == self.dtype and dim == sizes.dim and is_one_dtype


class FusedCall(NamedTuple):
    layer: BoundLayer
    product: str
    context: Context

    def joins(self, other: "FusedCall") -> bool:
        """Whether the two can be in one launch."""
        is_alike = self.product == other.product and self.layer.kind.spec.sizes == other.layer.kind.spec.sizes
        return is_alike and self.context.packing.is_like(other.context.packing)


def _broadcasting(tensor: Tensor, rank: int) -> list[int]:
    """Its address and strides, as if it had this many axes and were expanded."""
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [tensor.data_ptr(), *[0] * (rank - len(strides)), *strides]


def _stage_by_stage(image: Image, facts: Any) -> Image:
    """For PyTorch's profiler, which sees only what Python tells it."""

    def launches() -> Iterator[Launch]:
        for index, kernel in enumerate(image.stage_kernels, 2):
            is_attention = kernel.name.startswith("attention")
            with arrays.labelled("attention", lambda: facts) if is_attention else arrays.labelled("linear"):
                yield Launch(index)

    labelled: Any = copy.copy(image)
    labelled.launches = launches()
    return labelled


def run_fused(calls: Sequence[FusedCall], x: Tensor, keys_and_values: list[Tensor] | None = None) -> Tensor:
    """x and the result are padded, (batch, length, dim). The last layer's keys and values go into the list."""
    (samples, length, _), packing, dtype = x.shape, calls[0].context.packing, arrays.dtype_name(x)
    out, address = TENSORS.allocate(result(x.shape, dtype, zeroed=packing.kept is not None))
    places, stack = packing.places, []
    frame = [packing.tokens, *TENSORS.place_of(x), address, *out.stride()]
    for given in places:
        frame += () if given is None else TENSORS.place_of(given)
    for layer, _, (_, window, bias, rotary) in calls:
        frame += layer.frame
        frame += () if bias is None else _broadcasting(bias, 4)
        for table in rotary or ():
            frame += _broadcasting(table, 3)
        dtypes = None if bias is None else arrays.dtype_name(bias), rotary and arrays.dtype_name(rotary[0])
        stack.append(StackedLayer(layer.kind, window, *dtypes))
    batch = Batch(dtype, samples, rounded_up(length), places.key_mask is not None, keys_and_values is not None)
    image = stack_image(tuple(stack), batch, Division(rounded_up(packing.tokens), TENSORS.threads(), calls[0].product))
    sizes = calls[-1].layer.kind.spec.sizes
    if private.is_profiling():
        image = _stage_by_stage(image, [(samples, sizes.heads, length, sizes.head_dim), length, dtype, None])
    results = TENSORS.run_frame(image, frame)
    if keys_and_values is not None:
        by_heads = (results[name][:, :length].unflatten(-1, (-1, sizes.head_dim)) for name in ("keys", "values"))
        keys_and_values += [each.transpose(1, 2).to(x.dtype) for each in by_heads]
    return out
