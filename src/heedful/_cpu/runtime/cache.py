"""Compiled kernels on disk. A missing, read-only, full or damaged cache costs a compilation, never a result."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import tempfile
from pathlib import Path

import llvmlite
import platformdirs

from heedful._cpu import target
from heedful._cpu.runtime.interruptions import forks_postponed

_DIGEST_BYTES = hashlib.sha256().digest_size
_SOURCES = "_core/**/*.py", "_cpu/**/*.py", "_ops/*/spec.py", "_ops/*/cpu/**/*.py"  # all that a kernel is compiled from


def cache_dir() -> Path | None:
    """None for a user who has no home folder, as in many containers, and has chosen no other."""
    try:
        # Older versions of platformdirs leave a "~" that they cannot expand.
        return Path(os.environ.get("HEEDFUL_CACHE_DIR") or platformdirs.user_cache_dir("heedful")).expanduser()
    except RuntimeError:
        return None


def why_unwritable() -> str:
    return f"cannot write to {folder}" if (folder := cache_dir()) else "there is no home folder for the cache"


@functools.cache
def build_key() -> str:
    """Changes whenever the machine code could: with the kernels' sources, the compiler or the processor."""
    digest = hashlib.sha256()
    for source in sorted(path for pattern in _SOURCES for path in Path(__file__).parents[2].glob(pattern)):
        digest.update(source.read_bytes())
    with forks_postponed():  # it imports modules on first use
        compiler = importlib.metadata.version("numba"), llvmlite.__version__
    processor = [sorted(field) if isinstance(field, frozenset) else field for field in target.TARGET]
    digest.update(repr((compiler, processor)).encode())
    return digest.hexdigest()[:24]


def entry_path(name: str) -> Path:
    if (folder := cache_dir()) is None:
        raise FileNotFoundError(why_unwritable())
    return folder / f"{name}-{build_key()}.bin"


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()  # with the name, a renamed entry fails too


def read(name: str) -> bytes | None:
    try:
        path = entry_path(name)
        with path.open("rb") as file:
            # This is code that will run: take it only from ourselves or from root, who may have built the image.
            # Windows reports no owner here, so there only the folder's permissions protect it.
            facts = os.fstat(file.fileno())
            if hasattr(os, "geteuid") and (facts.st_uid not in (0, os.geteuid()) or facts.st_mode & 0o022):
                return None
            checksum, code = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return code if checksum == _checksum(path, code) else None


def write(name: str, code: bytes) -> bool:
    """Store the code by an atomic rename, and tell whether that worked."""
    temporary = None
    try:
        path = entry_path(name)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        with os.fdopen(handle, "wb") as file:
            file.write(_checksum(path, code) + code)
        os.chmod(temporary, 0o644)  # the folder decides who may read
        os.replace(temporary, path)
    except OSError:
        return False
    finally:
        if temporary:  # still there after an error or Ctrl-C
            with contextlib.suppress(OSError):
                os.unlink(temporary)
    return True
