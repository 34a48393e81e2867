"""A described layer's weights, bound once for the CPU kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from heedful._frameworks.torch import arrays, private
from heedful._frameworks.torch.memory import TENSORS
from heedful._frameworks.torch.storage import is_cpu_memory
from heedful._models.int8 import Int8Copy, int8_copy
from heedful._models.layer import NOT_PLAIN, Cross, Layer, Projection, Recurrent, Undescribed
from heedful._models.trials import activation_of, norm_of
from heedful._models.unfused import is_adapted
from heedful._ops.transformer.cpu.stack import layer_kind
from heedful._ops.transformer.spec import RMS_NORM, CrossSpec, Half, LayerSpec, Norm, RecurrentSpec, Weights, Widths

DTYPES = torch.float32, torch.bfloat16, torch.float16


def _layout_of(weight: Tensor) -> tuple[Any, ...]:
    return weight.dtype, weight.shape, weight.stride()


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
        self._layouts, self._guard = list(map(_layout_of, self.weights)), private.layout_guard(self.weights)
        self._addresses = list(map(Tensor.data_ptr, self.weights))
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
        weight, first_row, is_transposed = projection.weight, projection.first_row, projection.is_transposed
        whole = rows * projection.parts // projection.span
        bias, shape = self._array(projection.bias, whole), (columns, whole) if is_transposed else (whole, columns)
        spacing = projection.parts if projection.heads > 1 else 1
        if weight.shape != shape or not self._is_int8:
            name = self._array(weight, *shape)
            return Weights(rows, first_row, name, None, bias, is_transposed, weight.stride(1) == 1, spacing)
        int8 = int8_copy(projection.module, projection.weight_name)
        self._copies[int8] = weight
        values, scales = self._array(int8.values, *int8.values.shape), self._array(int8.scales, whole)
        return Weights(rows, first_row, values, scales, bias, spacing=spacing)

    def _norm(self, module: nn.Module | None, size: int, is_gated: bool = False) -> Norm:
        if module is None:
            return Norm()
        if (norm := norm_of(module, size, is_gated)) is None:
            raise Undescribed("the kernels lack its norms")
        weight, bias = (self._array(getattr(module, name, None), size) for name in ("weight", "bias"))
        return norm._replace(weight=weight, bias=bias)

    def _recurrent(self, layer: Layer, own: Recurrent, sizes: Widths) -> RecurrentSpec:
        (dim, heads, key_heads, head_dim, _), taps = sizes, own.convolution.weight
        assert layer.output_gate is not None
        if any(
            each.bias is not None for each in (*layer.qkvo[:3], layer.output_gate, own.beta, own.decay, own.convolution)
        ):
            raise Undescribed("its delta rule's inputs have biases")  # with those, padding is not zeros
        norm = self._norm(own.norm, head_dim, is_gated=True)
        if norm.kind != RMS_NORM or norm.weight_offset or norm.bias or not taps.is_contiguous():
            raise Undescribed("the kernels lack its delta rule's norm or convolution")
        names: Any = [
            self._array(taps, 2 * key_heads * own.key_dim + heads * head_dim, 1, taps.shape[-1]),
            self._array(own.log_rates, heads),
            self._array(own.decay_bias, heads),
        ]
        beta, decay = self._linear(own.beta, heads, dim), self._linear(own.decay, heads, dim)
        return RecurrentSpec(own.key_dim, names[0], taps.shape[-1], beta, decay, names[1], names[2], norm)

    def _spec(self, layer: Layer) -> LayerSpec:
        (q, k, v, o), (up, activation, down), head_dim = layer.qkvo, layer.mlp, layer.head_dim
        key_dim = layer.recurrent.key_dim if layer.recurrent else head_dim
        heads, kv_heads = (v if layer.recurrent else q).rows // head_dim, k.rows // key_dim
        dim, hidden, inner, keys = q.matrix.shape[-1], up.rows, heads * head_dim, kv_heads * key_dim
        sizes = Widths(dim, heads, kv_heads, head_dim, hidden)
        if kv_heads == 0 or heads % kv_heads or (layer.is_rotary and head_dim % 2):
            raise Undescribed("its weights' shapes do not fit together")
        if (code := activation_of(activation)) is None:
            raise Undescribed("the kernels lack its activation")

        def half(norm: Any, branch_norm: Any = None, gain: Tensor | None = None) -> Half:
            before, after = (norm, None) if layer.pre_norm else (None, norm)
            return Half(
                self._norm(before, dim), self._norm(branch_norm, dim), self._array(gain, dim), self._norm(after, dim)
            )

        def cross_spec(cross: Cross) -> CrossSpec:
            q, o = (
                self._linear(cross.qkvo[0], heads * head_dim, dim),
                self._linear(cross.qkvo[3], dim, heads * head_dim),
            )
            return CrossSpec(half(cross.norm), q, o, float(cross.scale))

        first, second = map(half, layer.norms, layer.branch_norms, layer.gains)
        widths = (keys, keys, inner) if layer.recurrent else (inner, keys, keys)
        qkv = [self._linear(each, rows, dim) for each, rows in zip((q, k, v), widths, strict=True)]
        return LayerSpec(
            sizes=sizes,
            halves=(first, second),
            qkvo=(*qkv, self._linear(o, dim, heads * head_dim)),
            head_norms=(self._norm(layer.head_norms[0], head_dim), self._norm(layer.head_norms[1], head_dim)),
            scale=float(layer.scale),
            up=self._linear(up, hidden, dim),
            gate=Weights() if layer.gate is None else self._linear(layer.gate, hidden, dim),
            down=self._linear(down, dim, hidden),
            activation=code,
            softcap=layer.softcap and float(layer.softcap),
            cross=layer.cross and cross_spec(layer.cross),
            output_gate=Weights() if layer.output_gate is None else self._linear(layer.output_gate, inner, dim),
            recurrent=layer.recurrent and self._recurrent(layer, layer.recurrent, sizes),
        )

    def is_current(self) -> bool:
        """No weight has been cast, moved, given other data or offloaded."""
        weights = self.weights
        if not self._guard(*weights):
            if not all(map(is_cpu_memory, weights)) or list(map(_layout_of, weights)) != self._layouts:
                return False
            self._guard = private.layout_guard(weights)
        is_in_place = list(map(Tensor.data_ptr, weights)) == self._addresses
        return is_in_place and all(map(Int8Copy.has_values_of, self._copies, self._copies.values()))
