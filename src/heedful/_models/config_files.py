"""How the config.json of a linearized or packed model says so. Importing this imports neither Transformers nor PyTorch.

Transformers ignores an entry that it does not know, and would load the weights into an ordinary model. So the file also
holds a *lock*: a sentence among the keys of `id2label`. Every release makes integers of those, whatever class or
options it loads with, and so raises an error that quotes the sentence. heedful takes it out as the file is read.
"""

import importlib
import json
from pathlib import Path
from typing import Any

from heedful._frameworks.imports import after_import
from heedful._frameworks.transformers import filter_config_files, release_refusal

RECORD = "heedful_linearized"
LINEARIZED = "this model has linear attention, from heedful.linearize: import heedful before you load it"
PACKED = "this model's weights were packed by heedful: import heedful.hf before you load it"


def lock(path: Path, sentence: str) -> None:
    entries = json.loads(path.read_text(encoding="utf-8"))
    entries["id2label"] = (entries.get("id2label") or {}) | {sentence: ""}
    path.write_text(json.dumps(entries, indent=2) + "\n", encoding="utf-8")


def _opened(entries: Any) -> Any:
    quantization = entries.get("quantization_config") if isinstance(entries, dict) else None
    loaders = {  # a model that is built from such a config needs them
        "linearizing.checkpoints": isinstance(entries, dict) and entries.get(RECORD),
        "transformers.quantizer": isinstance(quantization, dict) and quantization.get("quant_method") == "heedful",
    }
    if not any(loaders.values()):
        return entries
    if reason := release_refusal():
        raise RuntimeError(f"cannot load this model, which heedful has changed, because {reason}")
    for name in filter(loaders.get, loaders):
        importlib.import_module(f"{__package__}.{name}")
    labels = {key: x for key, x in (entries.pop("id2label", None) or {}).items() if key not in (LINEARIZED, PACKED)}
    return entries | {"id2label": labels} if labels else entries


def open_them_when_read() -> None:
    after_import("transformers.configuration_utils", lambda module: filter_config_files(module, _opened))
