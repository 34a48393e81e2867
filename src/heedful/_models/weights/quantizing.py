"""`accelerate`'s `quantize`: which weights get int8 copies."""

import time
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from heedful._cpu.runtime.notice import notify
from heedful._frameworks.torch import private
from heedful._models.patches import Changes, original_class
from heedful._models.weights.int8 import QUANTIZES, expect_int8, int8_copy, is_conv1d, outdate
from heedful._models.weights.linears import is_plain_matrix

_NOTICEABLE_SECONDS = 1.0


def _weights(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The linear layers': each one's full name, its module, and its name there."""
    for path, module in model.named_modules():
        if original_class(module) in (nn.Linear, NonDynamicallyQuantizableLinear, nn.MultiheadAttention) or is_conv1d(
            module
        ):
            for name, weight in private.own_parameters(module).items():
                if weight is not None and name.endswith("weight"):
                    yield f"{path}.{name}".lstrip("."), module, name


def check(model: nn.Module, quantize: Any) -> None:
    if not (quantize is None or (isinstance(quantize, str) and quantize == "int8")):
        raise ValueError(f"quantize must be 'int8' or None, got {quantize!r}")
    for path, module, name in _weights(model) if quantize else ():
        if not (weight := getattr(module, name)).is_cpu:
            raise ValueError(
                f"quantize='int8' runs on the CPU, but {path} is on {weight.device}; move the model there first"
            )


def choose(changes: Changes, model: nn.Module, quantize: str | None) -> None:
    """Copies are made afresh, since an edit through `.data` may leave no trace."""
    weights, start = list(_weights(model)), time.perf_counter()
    for _, module, name in weights:
        outdate(getattr(module, name))
        if quantize and not vars(module).get(QUANTIZES):
            changes.set(module, module, QUANTIZES, True)
    copied = [
        (module, name)
        for _, module, name in weights
        if vars(module).get(QUANTIZES) and is_plain_matrix(getattr(module, name))
    ]
    expect_int8([module for module, _ in copied])
    size = sum(copy.values.nbytes for copy in {int8_copy(*each) for each in copied})
    if (seconds := time.perf_counter() - start) > _NOTICEABLE_SECONDS and copied:
        notify(f"made int8 copies of {len(copied)} weights in {seconds:.1f} s; they take {size / 1e6:,.0f} MB")
