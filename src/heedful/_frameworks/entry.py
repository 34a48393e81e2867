"""The entry of a public function: a call like an earlier one skips its checks, its dispatch and its planning."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from heedful._core.operation import Operation
from heedful._frameworks import import_whole

Function = TypeVar("Function", bound=Callable[..., Any])


def bound(
    operation: Operation,
    call_to_bind: Callable[..., Any],
    takes: str,
    values_key: Callable[..., Any] | None = None,
    on_gpu: Callable[..., Any] | None = None,
    draw: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]:
    """For a function whose positional arguments are the operation's main inputs.

    `takes` lists the keywords that a bound call may have. `call_to_bind(framework, *arguments, **keywords)` checks them
    as the function does. It gives the call if that runs on the CPU and returns its outputs as they are, or None.

    If the checks or the plans depend on arrays' values, `values_key(arrays, tensors by name)` looks at those in each
    call. It gives what the plans need of them, or None to send the call the ordinary way.

    If the call has an input that is `drawn`, `draw(arrays, its shape, the keyword "seed")` makes it anew each time.

    For tensors that are not on the CPU, `on_gpu(arguments, keywords)` takes the cache's place. It too may give None.
    """
    keywords, main_count = frozenset(takes.split()), len(operation.signature.main)

    def decorate(ordinary: Function) -> Function:
        @functools.cache
        def cache() -> Any:
            import_whole("heedful._frameworks.torch")
            from heedful._frameworks.torch.bind_cache import BindCache

            return BindCache(operation, call_to_bind, keywords, values_key, draw)

        @functools.wraps(ordinary)
        def entry(*arguments: Any, **options: Any) -> Any:
            torch = sys.modules.get("torch")
            if (
                torch is not None
                and not torch.compiler.is_dynamo_compiling()
                and len(arguments) == main_count
                and type(arguments[0]) is torch.Tensor
            ):
                out = (cache().run if on_gpu is None or arguments[0].is_cpu else on_gpu)(arguments, options)
                if out is not None:
                    return out
            return ordinary(*arguments, **options)

        entry.bind_cache = cache  # type: ignore[attr-defined]
        return cast(Function, entry)

    return decorate


def binds(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether the bind cache would serve this call of a `bound` function. It is checked, and nothing is computed."""
    torch = sys.modules.get("torch")
    is_eager = torch is not None and not torch.compiler.is_dynamo_compiling() and type(arguments[0]) is torch.Tensor
    return is_eager and function.bind_cache().run(arguments, options, is_trial=True) is not None
