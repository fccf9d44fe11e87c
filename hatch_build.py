"""The requirements of the `epkit` distribution, which are its siblings in this repository.

They are on no package index, where a bare name would fail or fetch a stranger's package. So they
are named by their folders, or by their versions in a release build (`EPKIT_RELEASE=1`).
"""

import os
import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class SiblingRequirements(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        extras: dict[str, list[str]] = {}
        aliases: dict[str, str] = {}
        optional = {}
        for path in self.config["optional"]:
            # A provider with a choice of vendor packages has extras of its own, which become ours.
            name, own = Path(path).name, self._project(path).get("optional-dependencies", {})
            for extra in own if name in own else [name]:
                extras[extra] = [self._requirement(path, f"[{extra}]" if extra in own else "")]
            optional[name] = extras[name][0]
            aliases |= self._project(path)["entry-points"].get("epkit.aliases", {})
        metadata["dependencies"] = [
            self._requirement(path) + self._marker(path) for path in self.config["required"]
        ]
        metadata["optional-dependencies"] = {**extras, "all": list(optional.values())}
        # So that core knows these providers by name while they are not installed.
        metadata["entry-points"] = {
            "epkit.extras": {name: name for name in optional},
            "epkit.aliases": aliases,
        }

    def _marker(self, path: str) -> str:
        system = self.config["only-on"].get(path)
        return f" ; sys_platform == '{system}'" if system else ""

    def _project(self, path: str) -> Any:
        return tomllib.loads(Path(self.root, path, "pyproject.toml").read_text("utf-8"))["project"]

    def _requirement(self, path: str, extra: str = "") -> str:
        project = self._project(path)
        if os.environ.get("EPKIT_RELEASE") == "1":
            return f"{project['name']}{extra}=={project['version']}"
        return f"{project['name']}{extra} @ {Path(self.root, path).resolve().as_uri()}"
