"""Lines for the user on stderr, which may be missing, closed or broken."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

_PATIENT_SECONDS, _BAR_WIDTH = 1.0, 20


def _write(line: str) -> None:
    if (stream := sys.stderr) is None:
        return
    is_original = stream is sys.__stderr__
    with contextlib.suppress(OSError, ValueError):
        if is_original:  # past its buffer: a line stuck in there would make Python exit with status 120
            os.write(stream.fileno(), line.encode(stream.encoding, "backslashreplace"))
        else:
            print(line, end="", file=stream, flush=True)


def notify(text: str) -> None:
    _write(f"heedful: {text}\n")


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, OSError, ValueError):
        return False


@contextlib.contextmanager
def progress_line() -> Iterator[Callable[[int, int], None]]:
    """A function `show(done, total)`. After a second it draws a bar on a terminal, which is wiped at the end."""
    start, shown = time.perf_counter(), ""

    def show(done: int, total: int) -> None:
        nonlocal shown
        if (seconds := time.perf_counter() - start) > _PATIENT_SECONDS and _is_terminal():
            bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH)
            shown = f"heedful: [{bar}] {done} of {total} parts, {seconds:.1f} s"
            _write(f"\r{shown}")

    try:
        yield show
    finally:
        if shown:
            _write(f"\r{' ' * len(shown)}\r")
