"""Compiled kernels on disk. A missing, read-only, full or damaged cache costs a compilation, never a result."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

import llvmlite
import platformdirs

from heedful._cpu import sources, target
from heedful._cpu.runtime.interruptions import forks_postponed
from heedful._cpu.target import Target

_DIGEST_BYTES = hashlib.sha256().digest_size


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
def _key_for(processor: Target, compiler: str) -> str:
    fields = [sorted(field) if isinstance(field, frozenset) else field for field in processor]
    with forks_postponed():  # it may import a module
        return hashlib.sha256(repr((sources.digest(), compiler, fields)).encode()).hexdigest()[:24]


def build_key(processor: Target | None = None) -> str:
    """Changes whenever the machine code could: with the kernels' sources, LLVM or the processor, by default ours."""
    return _key_for(processor or target.TARGET, llvmlite.__version__)


def entry_path(name: str, processor: Target | None = None) -> Path:
    if (folder := cache_dir()) is None:
        raise FileNotFoundError(why_unwritable())
    return folder / f"{name}-{build_key(processor)}.bin"


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()  # with the name, a renamed entry fails too


def read(name: str, processor: Target | None = None) -> bytes | None:
    try:
        path = entry_path(name, processor)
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
