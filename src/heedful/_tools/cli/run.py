"""`heedful run`."""

import functools
import multiprocessing.spawn
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from heedful.compat import install

SETTINGS = {"allow_interspersed_args": False}  # whatever follows the script is its own


class Script(BaseException):
    """It carries a script out of the command, so that the script's errors and its Ctrl-C are Python's own."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self.start = start


class _RunWhenUnpickled(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(self.func, **self.keywords), ()


def _install_here_and_in_workers(**options: Any) -> None:
    """A spawned worker, such as a DataLoader's, imports the script again, but first unpickles what it is sent."""
    install(**options)
    usual, extra = (
        multiprocessing.spawn.get_preparation_data,
        _RunWhenUnpickled(_install_here_and_in_workers, **options),
    )
    multiprocessing.spawn.get_preparation_data = lambda name: usual(name) | {"heedful": extra}


def run(
    script: Annotated[str, typer.Argument(help="A Python file, or with -m, a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
    natten_version: Annotated[
        str | None, typer.Option(help="0.14, 0.17 or 0.21: what the code was written for.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Stand in for packages that are really installed too.")
    ] = False,
) -> None:
    """Run a script with heedful standing in for flash_attn, xformers, natten and fla."""
    if not is_module and not Path(script).exists():
        raise typer.BadParameter(f"there is no file {script}")
    sys.argv, sys.path[0] = (
        [script, *(arguments or ())],
        str(Path.cwd() if is_module else Path(script).resolve().parent),
    )
    _install_here_and_in_workers(force=force, **{"natten_version": natten_version} if natten_version else {})
    start = functools.partial(runpy.run_module, alter_sys=True) if is_module else runpy.run_path
    raise Script(functools.partial(start, script, run_name="__main__"))
