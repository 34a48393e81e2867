"""A line for the user on stderr, which may be missing, closed or broken."""

import contextlib
import os
import sys


def notify(text: str) -> None:
    stream, line = sys.stderr, f"heedful: {text}\n"
    if stream is None:
        return
    is_original = stream is sys.__stderr__
    with contextlib.suppress(OSError, ValueError):
        if is_original:  # past its buffer: a line stuck in there would make Python exit with status 120
            os.write(stream.fileno(), line.encode(stream.encoding, "backslashreplace"))
        else:
            print(line, end="", file=stream, flush=True)
