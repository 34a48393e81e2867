"""Counting neighborhood attention's multiply-adds with fvcore, which traces a model.

The unfused functions trace as matrix products, which fvcore counts itself. The functions for its older handles are for
code that registers them under names of its own.
"""

import importlib
import math
import re
from typing import Any

_OLDER = ["av_1d_flop", "av_2d_flop", "av_3d_flop", "qk_1d_rpb_flop", "qk_2d_rpb_flop", "qk_3d_rpb_flop"]
__all__ = ["add_natten_handle", "get_flops", *_OLDER]


def _shape(value: Any) -> list[int]:
    return value.type().sizes()


def _scores(inputs: list[Any], outputs: list[Any]) -> int:
    """With one more for each pair's softmax."""
    return math.prod(_shape(outputs[0])) * (_shape(inputs[0])[-1] + 1)


def _weighted_sums(inputs: list[Any], outputs: list[Any]) -> int:
    return math.prod(_shape(inputs[0])) * _shape(outputs[0])[-1]


def _fused(inputs: list[Any], outputs: list[Any]) -> int:
    names = re.findall(r"(\w+)[,)]", outputs[0].node().schema())
    given = dict(zip(names, inputs, strict=False))
    keys = math.prod(size.toIValue() for size in given["kernels"].node().inputs())
    *queries, dim = _shape(given["q"])
    return math.prod(queries) * keys * (dim + 1 + _shape(given["v"])[-1])


def add_natten_handle(flop_ctr: Any) -> Any:
    return flop_ctr.set_op_handle("heedful::neighborhood_attention", _fused)


def get_flops(model: Any, input: Any, disable_warnings: bool = False) -> int:
    counter = add_natten_handle(importlib.import_module("fvcore.nn").FlopCountAnalysis(model, input))
    return counter.unsupported_ops_warnings(not disable_warnings).total()


qk_1d_rpb_flop = qk_2d_rpb_flop = qk_3d_rpb_flop = _scores
av_1d_flop = av_2d_flop = av_3d_flop = _weighted_sums
