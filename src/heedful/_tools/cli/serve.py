"""`heedful serve`."""

import functools
import importlib.util
import sys
from typing import Annotated

import typer

from heedful._frameworks.transformers import release_refusal
from heedful._tools.cli import loading
from heedful._tools.cli.run import Script
from heedful._tools.cli.stop_strings import obey_stop_strings

SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
_NEEDED = "transformers", "accelerate", "fastapi", "openai", "uvicorn"


def _run_transformers(arguments: list[str]) -> None:
    sys.argv = ["transformers", *arguments]
    importlib.import_module("transformers.cli.transformers").main()


def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="Its name on the Hugging Face Hub, or its folder.")],
    quantize: loading.Quantize = None,
    attention: loading.Attention = None,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 admits other machines.")] = "127.0.0.1",
    port: int = 8000,
) -> None:
    """Run Transformers' OpenAI-compatible server, with the model accelerated and continuous batching on.

    Any other option goes to `transformers serve`.
    """
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise RuntimeError(f"serving needs {', '.join(missing)}; pip install 'heedful[serve]'")
    if reason := release_refusal():
        raise RuntimeError(reason)
    loading.here_and_in_workers(loading.accelerate_what_is_loaded, packs=True, quantize=quantize, attention=attention)
    loading.here_and_in_workers(obey_stop_strings)
    arguments = ["serve", model, "--continuous-batching", "--host", host, "--port", str(port), *context.args]
    raise Script(functools.partial(_run_transformers, arguments))
