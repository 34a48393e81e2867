"""`HeedfulConfig`: the request to load a model with packed weights."""

import importlib
from typing import Any, Literal

from transformers.utils.quantization_config import QuantizationConfigMixin

from heedful._cpu.products.formats import FORMATS

METHOD, FORMAT_VERSION = "heedful", 1


class HeedfulConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """As `from_pretrained`'s `quantization_config`, it packs each weight as it loads, and accelerates the model.

    No float copy of a packed weight is kept. `save_pretrained` writes the packed weights, and they load as they are.

    Args:
        quantize: "int8" or "int4". The embedding and the output head have 8 bits in both.
        attention, padding: as for `heedful.accelerate`.
    """

    def __init__(
        self,
        quantize: Literal["int8", "int4"] = "int8",
        attention: Literal["int8"] | None = None,
        padding: Literal["keep", "skip"] | None = None,
    ) -> None:
        allowed = {"quantize": tuple(FORMATS), "attention": ("int8", None), "padding": ("keep", "skip", None)}
        for (name, values), given in zip(allowed.items(), (quantize, attention, padding), strict=True):
            if not isinstance(given, str | None) or given not in values:
                raise ValueError(f"{name} must be {' or '.join(map(repr, values))}, got {given!r}")
        self.quant_method, self.format_version = METHOD, FORMAT_VERSION
        self.quantize, self.attention, self.padding = quantize, attention, padding
        importlib.import_module("heedful._models.transformers.quantizer")

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *others: Any, **options: Any) -> Any:
        settings = {name: value for name, value in config_dict.items() if name != "quant_method"}
        if (version := settings.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(
                f"this model's weights are packed in format version {version!r}, and this release of heedful reads "
                f"version {FORMAT_VERSION}; upgrade heedful"
            )
        return super().from_dict(settings, *others, **options)
