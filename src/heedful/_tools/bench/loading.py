"""A script that loads a model in a fresh process, runs it, and prints as JSON what that took.

Its arguments are a folder, and perhaps the format to pack it in. Transformers' imports and heedful's are not counted.
"""

import json
import sys
import threading
import time
from typing import Any

import torch
import transformers

from heedful._tools.diagnose import proc
from heedful.hf import HeedfulConfig

_PROBE_SECONDS = 0.002


def _memory(kind: str) -> int:
    return proc.size("self/status", kind)


def measure(folder: str, quantize: Any = None) -> dict[str, float]:
    config, options = transformers.AutoConfig.from_pretrained(folder), dict[str, Any]()
    kind = getattr(transformers, config.architectures[0])
    options["quantization_config"] = HeedfulConfig(quantize or "int8")  # which imports the rest of heedful
    resident, private, is_loaded = _memory("VmRSS"), [_memory("RssAnon")], threading.Event()

    def watch() -> None:
        while not is_loaded.wait(_PROBE_SECONDS):
            private.append(_memory("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    model = kind.from_pretrained(folder, **options if quantize else {})
    seconds = time.perf_counter() - start
    is_loaded.set()
    model.generate(torch.ones(1, 8, dtype=torch.long), max_new_tokens=4, do_sample=False)
    growth = {"resident": _memory("VmRSS") - resident, "private": _memory("RssAnon") - private[0]}
    return {"seconds": seconds, "peak_private": max(private) - private[0], **growth}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
