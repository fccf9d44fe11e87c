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
        optional = {Path(path).name: self._requirement(path) for path in self.config["optional"]}
        extras = {name: [requirement] for name, requirement in optional.items()}
        metadata["dependencies"] = [self._requirement(path) for path in self.config["required"]]
        metadata["optional-dependencies"] = {**extras, "all": list(optional.values())}
        metadata["entry-points"] = {"epkit.extras": {name: name for name in optional}}

    def _requirement(self, path: str) -> str:
        folder = Path(self.root, path).resolve()
        project = tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]
        if os.environ.get("EPKIT_RELEASE") == "1":
            return f"{project['name']}=={project['version']}"
        return f"{project['name']} @ {folder.as_uri()}"
