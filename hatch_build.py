"""Puts the source's commit into the wheel, where git cannot be asked for it."""

import runpy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CommitHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        module = runpy.run_path(str(Path(self.root) / "src/mapdiff/commit.py"))
        if version != "editable" and (commit := module["source_commit"]()):
            self._folder = TemporaryDirectory()
            path = Path(self._folder.name) / "commit.txt"
            path.write_text(commit)
            build_data["force_include"][str(path)] = f"mapdiff/{module['IN_WHEEL']}"
