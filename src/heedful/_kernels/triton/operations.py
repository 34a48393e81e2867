"""The operations again, with these kernels in place of the CPU's."""

import importlib
from dataclasses import replace
from typing import Any

from heedful._kernels.operations import EXACT, LINEAR, NEIGHBORHOOD, Operation

PREFIX = "triton_"


def _on_gpu(operation: Operation, package: str) -> Operation:
    def plan() -> Any:
        return importlib.import_module(f"{__package__}.{package}.plan")

    return replace(
        operation,
        name=PREFIX + operation.name,
        backend="triton",
        forward=lambda call, _, *wanted: plan().forward(call, *wanted),
        backward=lambda arrays, call, _, *rest: plan().backward(arrays, call, *rest),
    )


OPERATIONS = _on_gpu(EXACT, "attention"), _on_gpu(LINEAR, "linear"), _on_gpu(NEIGHBORHOOD, "neighborhood")
