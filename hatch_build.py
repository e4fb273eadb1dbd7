"""Give the root distribution the dependencies, scripts and entry points of the four packages."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class MergePackages(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        paths = sorted(Path(self.root).glob("packages/*/pyproject.toml"))
        projects = [tomllib.loads(path.read_text("utf-8"))["project"] for path in paths]
        required = {line for project in projects for line in project["dependencies"]}
        metadata["dependencies"] = sorted(r for r in required if not r.startswith("circuitkit-"))
        metadata["scripts"], metadata["entry-points"] = {}, {}
        for project in projects:
            metadata["scripts"] |= project.get("scripts", {})
            for group, entries in project.get("entry-points", {}).items():
                metadata["entry-points"].setdefault(group, {}).update(entries)
