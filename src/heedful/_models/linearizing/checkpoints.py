"""Saving and loading linearized models. Importing this wraps the methods of Transformers that do so.

A model that is built from a config with a record is linearized before its weights are loaded, so its projections and
maps are the checkpoint's. No wrapper changes what happens to any other model.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel, initialization

from heedful._frameworks.transformers import wrap
from heedful._models import config_files
from heedful._models.config_files import RECORD
from heedful._models.linearizing import attending, linearized
from heedful._models.linearizing.layers import self_attentions
from heedful._models.patches import all_or_nothing

Stock = Callable[..., Any]


def _set_record(config: Any, record: dict[str, Any] | None) -> None:
    vars(config).pop(RECORD, None)
    if record:
        setattr(config, RECORD, record)


def _save_pretrained(stock: Stock, model: Any, *arguments: Any, **options: Any) -> Any:
    """The layers say what is recorded, since `linearize` and `restore` may have been given only a part of the model."""
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)][::-1]  # they may share a config
    before, records = [getattr(part.config, RECORD, None) for part in parts], list(map(linearized.record_of, parts))
    try:
        for part, record in zip(parts, records, strict=True):
            _set_record(part.config, record)
        return stock(model, *arguments, **options)
    finally:
        for part, record in zip(parts, before, strict=True):
            _set_record(part.config, record)


def _to_json_file(stock: Stock, config: Any, json_file_path: Any, *arguments: Any, **options: Any) -> None:
    stock(config, json_file_path, *arguments, **options)
    if getattr(config, RECORD, None):
        config_files.lock(Path(json_file_path), config_files.LINEARIZED)


def _post_init(stock: Stock, model: Any) -> None:
    """The end of every model's constructor."""
    stock(model)
    if not (record := getattr(model.config, RECORD, None)):
        return
    layers = linearized.named_layers(model)
    wanted = record.get("layers", dict.fromkeys(layers, record))
    with all_or_nothing() as changes:
        linearized.set_record(changes, model, record)
        for name, module in layers.items():
            if name in wanted and not linearized.settings_of(module):
                linearized.linearize_layer(changes, module, wanted[name])
                changes.set(module, module, linearized.IS_LOADED, True)
        linearized.give_masks_as_structure(changes, model, filter(linearized.settings_of, layers.values()))


def _initialize_weights(stock: Stock, model: Any) -> None:
    """After loading, this fills what the checkpoint lacked, such as a decoder's projections. It leaves the rest."""
    stock(model)
    for module in self_attentions(model).values():
        if attending.fit_of(module):
            for x in attending.maps_of(module):
                initialization.zeros_(x)
        elif settings := linearized.settings_of(module):
            initialization.copy_(module.favor_projection, linearized.projection_for(module, settings))


def _load_from_state_dict(stock: Stock, model: Any, state_dict: Any, prefix: str, *rest: Any, **options: Any) -> None:
    """When `Trainer` resumes, it loads with `strict=False`."""
    for name, module in self_attentions(model).items():
        for entry in "favor_projection", attending.MAP_NAMES[0]:
            if f"{prefix}{name}.{entry}" in state_dict and not hasattr(module, entry):
                raise RuntimeError(
                    f"these weights are of a linearized model, but {prefix}{name} has another attention; call "
                    "heedful.linearize on the model as before, or load them with from_pretrained"
                )
    stock(model, state_dict, prefix, *rest, **options)


wrap(PreTrainedConfig, "to_json_file", _to_json_file)
wrap(PreTrainedModel, "save_pretrained", _save_pretrained)
wrap(PreTrainedModel, "post_init", _post_init)
wrap(PreTrainedModel, "initialize_weights", _initialize_weights)
wrap(PreTrainedModel, "_load_from_state_dict", _load_from_state_dict)
