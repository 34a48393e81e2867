"""The text of every module that kernels are compiled from, as it was when heedful was imported.

Most of those modules are imported only when a kernel is compiled, which may be days later, and after an upgrade. So the
cache's key, the imports and the compiler all read this one copy, and a kernel always agrees with its caller.
"""

import functools
import hashlib
import importlib.util
import json
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any, NamedTuple

BUNDLE = "bundled_sources"  # a module beside this one, which `hatch_build.py` writes


class _File(NamedTuple):
    path: str
    content: bytes
    time: float


_files: dict[str, _File] = {}  # by module


def _modules_in(folder: str, package: str) -> Iterator[tuple[str, str]]:
    """Each one's name and path. A frozen application may have only bytecode, or no such folder."""
    for entry in os.scandir(folder) if os.path.isdir(folder) else ():
        name, suffix = os.path.splitext(entry.name)
        if suffix in (".py", ".pyc") and name.isidentifier() and name != BUNDLE:
            module = package if name == "__init__" else f"{package}.{name}"
            yield module if suffix == ".py" else f"{module}.(bytecode)", entry.path  # which counts only in the digest
        elif not suffix and name != "__pycache__":
            yield from _modules_in(entry.path, f"{package}.{name}")


def read_files() -> dict[str, _File]:
    """Those in _core, _cpu and each operation's `cpu` folder, and each operation's spec."""
    root, files = os.path.dirname(os.path.dirname(os.path.abspath(__file__))), {}
    for part in "_core", "_cpu", "_ops":
        for module, path in _modules_in(os.path.join(root, part), f"heedful.{part}"):
            if part != "_ops" or module.split(".")[3:4] in (["cpu"], ["spec"]):
                with open(path, "rb", buffering=0) as file:
                    files[module] = _File(path, file.readall(), os.fstat(file.fileno()).st_mtime)
    return files


class _Loader(SourceFileLoader):
    """It takes cached bytecode only if that was made from the file as it was."""

    def path_stats(self, path: str) -> dict[str, Any]:
        return {"mtime": _files[self.name].time, "size": len(_files[self.name].content)}

    def get_data(self, path: str) -> bytes:
        return _files[self.name].content if path == self.path else super().get_data(path)

    def set_data(self, path: str, data: Any, **options: Any) -> None:
        if os.path.exists(self.path):  # or it would bring back the folders of a package that has been removed
            super().set_data(path, data, **options)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name not in _files or sys.modules.get(__name__) is not _this_module:  # then heedful was imported afresh
            return None
        return importlib.util.spec_from_file_location(name, _files[name].path, loader=_Loader(name, _files[name].path))


_this_module = sys.modules.get(__name__)


def pin() -> None:
    """Read them, and have `import` take them from that copy."""
    _files.update(read_files())
    sys.meta_path.insert(0, _Finder)


def imported_text(module: str) -> str | None:
    return importlib.util.decode_source(_files[module].content) if module in _files else None


def bundle() -> str:
    """The bundle's source: all their texts, in a constant that survives freezing."""
    texts = {module: importlib.util.decode_source(file.content) for module, file in sorted(read_files().items())}
    return f'"""Written by hatch_build.py."""\n\nTEXTS = {zlib.compress(json.dumps(texts).encode())!r}\n'


@functools.cache
def bundled_texts() -> dict[str, str]:
    """By module. Empty if the sources are there, or heedful was never built."""
    if __name__ in _files:
        return {}
    try:
        from heedful._cpu.bundled_sources import TEXTS  # type: ignore[import-not-found, import-untyped, unused-ignore]
    except ModuleNotFoundError:
        return {}
    return json.loads(zlib.decompress(TEXTS))


@functools.cache
def digest() -> str:
    contents = [_files[module].content for module in sorted(_files)]
    return hashlib.sha256(b"\0".join([*contents, *map(str.encode, bundled_texts().values())])).hexdigest()
