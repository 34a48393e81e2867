"""Autocast does not reach into other libraries' own kernels, so it must not reach into their stand-ins."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

from heedful._frameworks.torch import arrays

Function = TypeVar("Function", bound=Callable[..., Any])


def without_autocast(function: Function, *, except_on_cpu: bool = False) -> Function:
    """Turns it off, during each call, for the device of the first tensor among the arguments."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        for value in (*arguments, *keywords.values()):
            if isinstance(value, Tensor):
                if except_on_cpu and value.is_cpu:
                    break
                with arrays.exact_arithmetic(value):
                    return function(*arguments, **keywords)
        return function(*arguments, **keywords)

    return cast(Function, call)
