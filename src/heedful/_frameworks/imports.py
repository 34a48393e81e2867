"""Acting on another library's module once the program has imported it, without importing it."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _LoaderThen:
    """The module's own loader, followed by an action. The module never sees it."""

    def __init__(self, loader: Any, action: Callable[[ModuleType], None]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)


class _Watcher:
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                spec.loader = _LoaderThen(spec.loader, self._action)  # type: ignore[assignment]
                return spec
        return None


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with the module of this name: at once if it has been imported, and otherwise when it is."""
    if sys.modules.get(name) is not None:
        action(importlib.import_module(name))  # which waits, if another thread is still running it
    else:
        sys.meta_path.insert(0, _Watcher(name, action))
