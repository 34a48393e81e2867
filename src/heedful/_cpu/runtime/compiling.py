"""Turning kernels into machine code, in a child process.

An import of Numba that Ctrl-C or a fork cuts short can be neither finished nor repeated, but a child can be dropped at
any moment. Where none can be started, the caller's process compiles, and those two have to wait.
"""

import contextlib
import hashlib
import importlib
import marshal
import os
import subprocess
import sys
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from heedful._cpu import target
from heedful._cpu.runtime import cache
from heedful._cpu.runtime.interruptions import forks_postponed, uninterrupted
from heedful._cpu.variant import PLAIN, Variant, compiling

# The child's output is lines. Those with this mark are its replies: "ready", then each kernel's code in hexadecimal.
_REPLY = b"heedful replies: "
_PACKAGE_FOLDER = str(Path(__file__).absolute().parents[2])
_CHILD_PROGRAM = """
import marshal, sys
search_path, package_folder, request = marshal.load(sys.stdin.buffer)
sys.path += search_path  # behind the standard library, which no file of the user's may shadow
package = sys.modules["heedful"] = type(sys)("heedful")  # this very copy, without importing its public API
package.__path__ = [package_folder]
from heedful._cpu.runtime.compiling import serve
serve(**request)
"""


class Source(NamedTuple):
    """Where a kernel's Python function is, and its variant's fields."""

    module: str
    name: str
    product: str = PLAIN.product
    text: str = ""  # of a user's function. What has this name then makes the kernel from it

    @property
    def symbol(self) -> str:
        symbol = Variant(self.product).symbol(self.name)
        return f"{symbol}_{hashlib.sha256(self.text.encode()).hexdigest()[:24]}" if self.text else symbol

    def function(self) -> Any:
        found = getattr(importlib.import_module(self.module), self.name)
        return found(self.text) if self.text else found


def machine_code(sources: Sequence[Source]) -> Generator[bytes, None, None]:
    """Each kernel's object code, as it is finished. Closing the generator ends the child."""
    with contextlib.ExitStack() as cleanup:
        other_output: list[bytes] = []
        try:
            replies = _replies(_start_child(sources, cleanup), other_output)
        except OSError:  # a sandbox, a limit on processes, or an emulator that cannot run its guest's programs
            replies = iter(())
        if next(replies, None) != "ready":
            yield from map(_compile, sources)
            return
        for source in sources:
            if (code := next(replies, None)) is None:
                reason = b"".join(other_output).decode(errors="replace") or "it was killed, perhaps for lack of memory"
                raise RuntimeError(f"the process that compiles {source.name} failed: {reason}")
            yield bytes.fromhex(code)


def _start_child(sources: Sequence[Source], cleanup: contextlib.ExitStack) -> IO[bytes]:
    """Its stdout and stderr, as one stream."""
    if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name.lower():
        raise OSError("sys.executable is the application itself, which must not be started again")
    # The child gets our search path, so it needs neither the working directory (-P) nor `site` and its hooks (-S).
    flags = ["-P", "-S", "-Wignore"] + ["-E"] * sys.flags.ignore_environment + ["-B"] * sys.dont_write_bytecode
    search_path = [str(entry) for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    # Numba's settings are meant for the user's own functions, and are no part of the cache's key.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "PYTHONPATH"))}
    processor = target.TARGET._asdict()
    environment["HEEDFUL_ISA"] = processor.pop("shape").name
    request = {"sources": list(map(tuple, sources)), "processor": processor, "build_key": cache.build_key()}
    with forks_postponed():  # a fork that took the child's ends of the pipes along would keep them open
        child = subprocess.Popen(
            [sys.executable, *flags, "-c", _CHILD_PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            # Away from the terminal: whether Ctrl-C ends the call is for our caller to decide.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        cleanup.enter_context(child)
        cleanup.callback(child.kill)
    with cast(IO[bytes], child.stdin) as stdin:
        marshal.dump((search_path, _PACKAGE_FOLDER, request), stdin)
    return cast(IO[bytes], child.stdout)


def _replies(output: IO[bytes], other_output: list[bytes]) -> Iterator[str]:
    for line in output:
        if _REPLY in line and line.endswith(b"\n"):  # without its end, it was cut short
            yield line.partition(_REPLY)[2].strip().decode()
        else:
            other_output.append(line)


def serve(sources: list[tuple[str, ...]], processor: dict[str, Any], build_key: str) -> None:
    """The child's main function."""

    def reply(text: str) -> None:
        sys.stdout.buffer.write(_REPLY + text.encode() + b"\n")
        sys.stdout.buffer.flush()

    target.TARGET = target.TARGET._replace(**processor)
    importlib.import_module("heedful._cpu.compiler.build")
    if cache.build_key() == build_key:  # else it found another Numba than its parent, or the sources have changed
        reply("ready")
        for source in sources:
            reply(_compile(Source(*source)).hex())


def _compile(source: Source) -> bytes:
    with uninterrupted(), compiling(Variant(source.product)):
        from heedful._cpu.compiler import build

        return build.object_code(source.function(), source.symbol, target.TARGET)
