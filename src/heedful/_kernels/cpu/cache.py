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

from heedful import _spec
from heedful._kernels.cpu.target import TARGET

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path:
    chosen = os.environ.get("HEEDFUL_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("heedful")


@functools.cache
def build_key() -> str:
    """Changes whenever the machine code could: with the kernels' sources, the compiler or the processor."""
    digest = hashlib.sha256()
    for source in sorted([*Path(__file__).parent.rglob("*.py"), *Path(_spec.__file__).parent.glob("*.py")]):
        digest.update(source.read_bytes())
    compiler = importlib.metadata.version("numba"), llvmlite.__version__
    digest.update(repr((compiler, TARGET.triple, TARGET.cpu, sorted(TARGET.features), TARGET.shape)).encode())
    return digest.hexdigest()[:24]


def entry_path(name: str) -> Path:
    return cache_dir() / f"{name}-{build_key()}.bin"


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()  # with the name, a renamed entry fails too


def read(name: str) -> bytes | None:
    path = entry_path(name)
    try:
        with path.open("rb") as file:
            # This is code that will run: take it only from ourselves or from root, who may have built the image.
            facts = os.fstat(file.fileno())
            if hasattr(os, "geteuid") and (facts.st_uid not in (0, os.geteuid()) or facts.st_mode & 0o022):
                return None
            checksum, code = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return code if checksum == _checksum(path, code) else None


def write(name: str, code: bytes) -> bool:
    """Store the code by an atomic rename, and tell whether that worked."""
    path, temporary = entry_path(name), None
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        with os.fdopen(handle, "wb") as file:
            file.write(_checksum(path, code) + code)
        os.chmod(temporary, 0o644)  # the folder decides who may read
        os.replace(temporary, path)
    except OSError:
        if temporary:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
        return False
    return True
