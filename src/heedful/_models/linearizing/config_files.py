"""How the config.json of a linearized model says so. Importing this imports neither Transformers nor PyTorch.

Transformers ignores an entry that it does not know, and would load the weights into a softmax model. So the file also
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
_LOCK = "this model has linear attention, from heedful.linearize: import heedful before you load it"


def lock(path: Path) -> None:
    entries = json.loads(path.read_text(encoding="utf-8"))
    entries["id2label"] = (entries.get("id2label") or {}) | {_LOCK: ""}
    path.write_text(json.dumps(entries, indent=2) + "\n", encoding="utf-8")


def _opened(entries: Any) -> Any:
    if not (isinstance(entries, dict) and entries.get(RECORD)):
        return entries
    if reason := release_refusal():
        raise RuntimeError(f"cannot load this linearized model, because {reason}")
    importlib.import_module(
        "heedful._models.linearizing.checkpoints"
    )  # a model that is built from this config is then linearized
    labels = entries.pop("id2label", None) or {}
    labels.pop(_LOCK, None)
    return entries | {"id2label": labels} if labels else entries


def open_them_when_read() -> None:
    after_import("transformers.configuration_utils", lambda module: filter_config_files(module, _opened))
