"""The build's one extra step. Kernels are compiled from their source, which a frozen application leaves behind."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BundleSources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        folder = Path("src/heedful/_cpu")
        sources = runpy.run_path(str(self.root / folder / "sources.py"))
        bundle = folder / f"{sources['BUNDLE']}.py"
        (self.root / bundle).write_text(sources["bundle"]())
        build_data["artifacts"].append(f"/{bundle.as_posix()}")  # though git ignores it
