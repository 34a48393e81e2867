"""Progress on stderr: a bar in a terminal, and elsewhere a line for each stage."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


class Stages:
    def __init__(self, bar: Progress, count: int, steps: int) -> None:
        self._bar, self._count, self._steps, self._begun = bar, count, steps, 0
        self._task = bar.add_task("", total=count * steps)

    def begin(self, name: str) -> None:
        done, self._begun = self._begun * self._steps, self._begun + 1
        label = f"{self._begun}/{self._count} {name}"
        self._bar.update(self._task, description=label, completed=done, refresh=True)
        if not self._bar.console.is_terminal:
            self._bar.console.print(label)

    def advance(self) -> None:
        self._bar.update(self._task, advance=1, refresh=True)


@contextlib.contextmanager
def stages(count: int, steps: int = 1) -> Iterator[Stages]:
    """For `count` stages of `steps` steps each."""
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True, highlight=False)
    # A refreshing thread would take time from a benchmark.
    with Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
        yield Stages(bar, count, steps)
