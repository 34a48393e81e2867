"""Answering imports of other libraries with heedful's compat modules."""

import functools
import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import itertools
import re
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from heedful.compat import _transformers
from heedful.compat._packages import NATTEN_RELEASES, Package, packages


class _Default(str):
    """A default that can be told from the same value, chosen."""


DEFAULT_NATTEN = _Default("0.21")


def _lacks(name: str) -> str:
    package = name.partition(".")[0]
    return f"{name} is not provided by heedful, which stands in for {package} here; see heedful's docs/migrating.md"


def _is_importing() -> bool:
    """Python asks a finder in the same way to import a module and to look for one. Only the caller tells which."""
    callers = [frame.f_code.co_name for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(2)), 2)]
    return callers == ["_find_spec", "_find_and_load_unlocked"]


def _normalized(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()


def _names_in(source: str) -> dict[str, Any]:
    module, _, attribute = source.partition(":")
    found = importlib.import_module(f"{__package__}.{module}")
    return vars(getattr(found, attribute)) if attribute else {name: getattr(found, name) for name in found.__all__}


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str, version: str, package: str) -> None:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: heedful's stand-in\n"
        self._texts = {"METADATA": metadata, "top_level.txt": package}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self.packages: dict[str, Package] = {}

    def has_flash_attn(self) -> bool:
        return "flash_attn" in self.packages

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package = self.packages.get(name.partition(".")[0])
        if package is None:
            return None
        if name in package.modules:
            return ModuleSpec(name, self, origin=__file__, is_package=True)
        if _is_importing():
            # With a `name`, `from package import x` would put a message of its own in the place of this one.
            raise ModuleNotFoundError(_lacks(name))
        return None

    def exec_module(self, module: ModuleType) -> None:
        package = self.packages[module.__name__.partition(".")[0]]
        names = {name: x for source in package.modules[module.__name__] for name, x in _names_in(source).items()}
        own = {name: x for name, x in names.items() if f"{module.__name__}.{name}" not in package.modules}
        missing = functools.partial(_submodule, package, module.__name__)
        vars(module).update(own, __all__=list(own), __file__=__file__, __version__=package.version, __getattr__=missing)

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        wanted = context and context.name
        for name, package in self.packages.items():
            for distribution in package.distributions if wanted else package.distributions[:1]:
                if not wanted or _normalized(wanted) == _normalized(distribution):
                    yield _Distribution(distribution, package.version, name)


def _submodule(package: Package, parent: str, name: str) -> ModuleType:
    if f"{parent}.{name}" not in package.modules:
        raise AttributeError(_lacks(f"{parent}.{name}"))
    return importlib.import_module(f"{parent}.{name}")


_FINDER = _Finder()


def _is_really_installed(name: str) -> bool:
    """A bare folder of that name is no package."""
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None and spec.loader is not _FINDER


def install(*names: str, natten_version: str = DEFAULT_NATTEN, force: bool = False) -> list[str]:
    """Make imports of these packages find heedful's compat modules, in this process. It returns those that now do.

    Args:
        names: of "flash_attn", "xformers", "natten", "fla" and "causal_conv1d". None means all.
        natten_version: "0.14", "0.17" or "0.21", whose positional arguments and defaults apply. If you choose none, a
            positional stride warns, since older code means a dilation by it.
        force: also stand in for a package that is really installed.
    """
    if not isinstance(natten_version, str) or natten_version not in NATTEN_RELEASES:
        raise ValueError(
            f"natten_version must be one of {', '.join(map(repr, NATTEN_RELEASES))}, got {natten_version!r}"
        )
    known, chosen = packages(None if natten_version is DEFAULT_NATTEN else natten_version), {}
    for name in names or known:
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"heedful stands in for {', '.join(map(repr, known))}, got {name!r}")
        is_left_alone, current = _is_really_installed(name) and not force, _FINDER.packages.get(name)
        wanted = current if current and natten_version is DEFAULT_NATTEN else known[name]
        if name in sys.modules and wanted != current and (names or not is_left_alone):
            raise RuntimeError(
                f"{name} has already been imported; call heedful.compat.install before anything imports it"
            )
        if not is_left_alone:
            chosen[name] = wanted
    _FINDER.packages |= chosen
    if chosen and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if "flash_attn" in chosen:
        _transformers.adapt(_FINDER.has_flash_attn)
    return list(chosen)


def uninstall() -> None:
    """Undo `install`. Modules that have already imported the stand-ins keep them."""
    for name in [name for name in sys.modules if name.partition(".")[0] in _FINDER.packages]:
        del sys.modules[name]
    _FINDER.packages = {}
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
