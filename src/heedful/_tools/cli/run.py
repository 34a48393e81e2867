"""`heedful run`."""

import builtins
import functools
import pkgutil
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from heedful._tools.cli import loading
from heedful.compat import install
from heedful.compat._redirect import redirect_flex_attention

SETTINGS = {"allow_interspersed_args": False}  # whatever follows the script is its own


class Script(BaseException):
    """It carries a script out of the command, so that the script's errors and its Ctrl-C are Python's own."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self.start = start


def _put_first_on_path(folder: Path, always: bool = False) -> None:
    """Unless it was started with -P, Python has put this command's own folder there."""
    if not sys.flags.safe_path:
        sys.path[0] = str(folder)
    elif always:
        sys.path.insert(0, str(folder))


def _run_as_main(script: str, arguments: list[str], is_module: bool) -> None:
    """The script stays `__main__` after its last line, for its threads and exit handlers, which runpy's public
    functions would not let it. `_run_module_as_main` is what the interpreter itself calls.
    """
    main, path = ModuleType("__main__"), Path(script).absolute()
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main  # spawned workers know it by the second name
    sys.argv = ["-m" if is_module else script, *arguments]
    if is_module:
        _put_first_on_path(Path.cwd())
        runpy._run_module_as_main(script)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(str(path)) is not None:  # a folder or an archive
        _put_first_on_path(path, always=True)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        _put_first_on_path(path.resolve().parent)
        is_compiled = path.suffix == ".pyc"
        loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", str(path))
        vars(main).update(__file__=str(path), __cached__=None, __loader__=loader)
        # A source file's loader would cache its bytecode, which Python does not do for a script.
        code: Any = loader.get_code("__main__") if is_compiled else compile(path.read_bytes(), path, "exec")
        exec(code, vars(main))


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
    accelerate: Annotated[
        bool, typer.Option("--accelerate", help="Accelerate every model that it loads with from_pretrained.")
    ] = False,
    quantize: loading.Quantize = None,
    attention: loading.Attention = None,
    padding: loading.Padding = None,
) -> None:
    """Run a script with heedful standing in for flash_attn, FlexAttention and others, or its models accelerated."""
    if not is_module and not Path(script).exists():
        raise typer.BadParameter(f"there is no file {script}")
    options = {"quantize": quantize, "attention": attention, "padding": padding}
    if accelerate:
        loading.here_and_in_workers(loading.accelerate_what_is_loaded, packs=False, **options)
    elif given := [name for name, value in options.items() if value]:
        raise typer.BadParameter(f"--{given[0]} needs --accelerate")
    loading.here_and_in_workers(install, force=force, **{"natten_version": natten_version} if natten_version else {})
    loading.here_and_in_workers(redirect_flex_attention)
    raise Script(functools.partial(_run_as_main, script, arguments or [], is_module))
