"""Running a layer that has pauses."""

from collections.abc import Iterator

import torch
from torch import Tensor

from heedful._cpu.runtime.programs import Launch
from heedful._models.recording.pauses import Paused
from heedful._models.recording.sides import Scope
from heedful._models.running.calls import as_rows
from heedful._ops.transformer.cpu.stack import StackImage


def with_pauses(
    image: StackImage, pauses: list[Paused], scope: Scope, scratch: dict[str, Tensor], length: int
) -> Iterator[Launch]:
    """The image's launches, between which PyTorch computes what the kernels lack."""
    launches = list(image.launches)
    for end_stage, number, given, out in image.pauses:
        while launches and launches[0].end_stage <= end_stage:
            yield launches.pop(0)
        yield Launch(end_stage)
        value, dims = pauses[number]
        for spill, name in zip(value.spills, given, strict=True):
            scope.give(spill.side, scratch[name][:, :length])
        with torch.no_grad():
            scratch[out][:, :length] = as_rows(scope.value(value.side), dims)
    yield from launches
