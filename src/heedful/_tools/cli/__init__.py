"""The `heedful` command. Results go to stdout and progress to stderr; it exits 1 on failure and 2 on wrong usage."""

import sys

import typer

from heedful._tools.cli import serve
from heedful._tools.cli.bench import bench
from heedful._tools.cli.check import check
from heedful._tools.cli.info import info
from heedful._tools.cli.profile import profile
from heedful._tools.cli.run import SETTINGS, Script, run
from heedful._tools.cli.warmup import warmup
from heedful._tools.diagnose.units import printable

app = typer.Typer(help="Attention that is really faster.", no_args_is_help=True, add_completion=False)
app.command()(bench)
app.command()(profile)
app.command()(check)
app.command()(info)
app.command()(warmup)
app.command(context_settings=SETTINGS)(run)
app.command(context_settings=serve.SETTINGS)(serve.serve)


def main() -> None:
    try:
        app(prog_name="heedful")
    except Script as script:
        start = script.start
    except (ValueError, TypeError, MemoryError, OSError, RuntimeError) as error:
        lines = (str(error).strip() or type(error).__name__).splitlines()
        sys.exit("heedful: " + "\n".join(map(printable, lines)))
    start()
