"""The quantizer behind `HeedfulConfig`. Importing this registers it with Transformers.

In a file, a packed weight is one tensor of bytes under the weight's own name. While a model loads, such bytes stand in
the weight's place; afterwards they are checked against the weight's shape, and only then can a kernel reach them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

from heedful._cpu.products.formats import FORMATS, Format
from heedful._frameworks.transformers import CONVERSIONS, wrap
from heedful._models import config_files, survey
from heedful._models.weights import quantizing
from heedful._models.weights.kinds import DTYPES, is_packable, is_transposed
from heedful._models.weights.matrices import Packed, pack, packed_size
from heedful._models.weights.tensors import PackedWeight
from heedful.hf._config import METHOD, HeedfulConfig


class _Wanted:
    """A weight, as the model was built with it."""

    def __init__(self, choice: quantizing.Choice) -> None:
        self.form, self.is_transposed = choice.form, is_transposed(choice.owner)
        self.shape, self.dtype = tuple(choice.weight.shape), choice.weight.dtype
        self.packed_shape = (*self.shape[:-2], *self.shape[:-3:-1]) if self.is_transposed else self.shape

    def check_floats(self, path: str, weight: Tensor) -> None:
        if weight.shape != self.shape:
            raise ValueError(
                f"the checkpoint's {path} has shape {tuple(weight.shape)}, but the config gives {self.shape}"
            )

    def format_of(self, path: str, memory: Tensor) -> Format:
        """Under another head, a table may count as the vocabulary's or not, so the bytes decide."""
        for form in self.form, *FORMATS.values():
            if memory.shape == _stored_shape(form, self.packed_shape):
                return form
        raise ValueError(
            f"the checkpoint's {path} is packed as {tuple(memory.shape)} bytes, but its shape in the config, "
            f"{self.shape}, takes {_stored_shape(self.form, self.packed_shape)} in {self.form.name}"
        )


def _stored_shape(form: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], packed_size(form, shape[-2:])


def _as_stored(packed: Packed) -> Tensor:
    return packed.memory.view(_stored_shape(packed.form, packed.shape))


class _Packing(ConversionOps):  # type: ignore[misc]
    def __init__(self, wanted: dict[str, _Wanted]) -> None:
        self._wanted = wanted

    def _packed(self, path: str, weight: Tensor) -> Tensor:
        wanted = self._wanted.get(path)
        if wanted is None or weight.shape != wanted.shape or not is_packable(weight):
            return weight
        return _as_stored(pack(weight.mT if wanted.is_transposed else weight, wanted.form))

    def convert(self, input_dict: dict[str, Any], **options: Any) -> dict[str, Tensor]:
        return {path: self._packed(path, x[0] if isinstance(x, list) else x) for path, x in input_dict.items()}


def _only_renamings(conversions: Any) -> list[Any]:
    """Bytes cannot be split or transposed, so the files keep the model's own tensors."""
    return [each for each in conversions or () if not isinstance(each, WeightConverter)]


class HeedfulQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True  # by an adapter. A packed weight itself refuses

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return True

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        devices = device_map.values() if isinstance(device_map, dict) else [device_map]
        if any(str(device) not in ("None", "cpu", "auto") for device in devices):
            raise ValueError(f"weights that heedful packs run on the CPU, got device_map={device_map!r}")

    def update_device_map(self, device_map: Any) -> None:
        return None

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in DTYPES:
            raise ValueError(f"beside packed weights, dtype must be float32, bfloat16 or float16, got {dtype}")
        return dtype

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **options: Any) -> None:
        for path in (str(path) for path in checkpoint_files or () if str(path).endswith(".safetensors")):
            try:
                safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged: {error}") from None
        found = quantizing.choices(model, FORMATS[self.quantization_config.quantize])
        self._wanted = {choice.path: _Wanted(choice) for choice in found}

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return param_name in self._wanted

    def get_quantize_ops(self) -> _Packing:
        return _Packing(self._wanted)

    def update_weight_conversions(self, weight_conversions: Any, *others: Any, **options: Any) -> Any:
        return _only_renamings(weight_conversions) if self.pre_quantized else weight_conversions

    def _weight_from(self, path: str, given: Tensor) -> Tensor:
        wanted = self._wanted.get(path)
        if wanted is None or given.dtype != torch.uint8:
            if wanted:
                wanted.check_floats(path, given)
            if not self.pre_quantized:  # a view of the checkpoint would keep all of that mapped
                given.data = given.detach().clone()
            return given
        packed = Packed(wanted.format_of(path, given), wanted.packed_shape, given.detach().contiguous().view(-1))
        return nn.Parameter(PackedWeight(packed, wanted.dtype, wanted.is_transposed), requires_grad=False)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        places, weights = list(model.named_parameters(remove_duplicate=False)), dict[int, Tensor]()
        for path, given in sorted(places, key=lambda place: place[0] not in self._wanted):
            if id(given) not in weights:  # a tied pair stays one
                weights[id(given)] = self._weight_from(path, given)
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, weights[id(given)])
        for buffer in () if self.pre_quantized else model.buffers():
            buffer.data = buffer.detach().clone()
        setattr(model, CONVERSIONS, _only_renamings(getattr(model, CONVERSIONS, None)))
        self._wanted = {}
        survey.accelerate(model, None, self.quantization_config.attention, self.quantization_config.padding)
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """The weights can then be trained, unless others are frozen, as under an adapter."""
        trains = all(x.requires_grad for x in model.parameters() if type(x) is not PackedWeight)
        floats = {id(x): nn.Parameter(x.floats(), trains) for x in model.parameters() if type(x) is PackedWeight}
        for path, weight in list(model.named_parameters(remove_duplicate=False)):
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, floats.get(id(weight), weight))
        return model if dtype in (None, model.config.dtype) else model.to(dtype)

    def get_state_dict_and_metadata(self, model: Any, *others: Any, **options: Any) -> tuple[Any, dict[str, str]]:
        entries = model.state_dict().items()
        return {path: _as_stored(x.packed) if type(x) is PackedWeight else x for path, x in entries}, {}


def _to_json_file(stock: Callable[..., None], config: Any, json_file_path: Any, *others: Any, **options: Any) -> None:
    stock(config, json_file_path, *others, **options)
    if dict(getattr(config, "quantization_config", None) or ()).get("quant_method") == METHOD:
        config_files.lock(Path(json_file_path), config_files.PACKED)


def _memory_footprint(stock: Callable[..., int], model: nn.Module, *others: Any, **options: Any) -> int:
    """Transformers counts a packed weight as the floats that it stands for."""
    packed = (x for x in model.parameters() if isinstance(x, PackedWeight))
    return stock(model, *others, **options) - sum(x.numel() * x.itemsize - x.packed.memory.nbytes for x in packed)


register_quantization_config(METHOD)(HeedfulConfig)
register_quantizer(METHOD)(HeedfulQuantizer)
wrap(PreTrainedConfig, "to_json_file", _to_json_file)
wrap(PreTrainedModel, "get_memory_footprint", _memory_footprint)
