"""Puts CUTLASS's headers, with their licence, into the package that is being built."""

import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CutlassHeaders(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        cutlass = metadata.distribution("nvidia-cutlass")
        licence = cutlass.read_text("licenses/LICENSE.txt")
        if licence is None:
            raise RuntimeError(
                "nvidia-cutlass has no licence file, so its headers cannot be shipped"
            )
        target = Path(self.root, "src/epkit_cuda/third_party/cutlass")
        stamp = target / "VERSION"  # Written last. An editable installation may be reading them.
        if stamp.is_file() and stamp.read_text("utf-8") == cutlass.version:
            return
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(
            str(cutlass.locate_file("cutlass_library/source/include")), target / "include"
        )
        (target / "LICENSE.txt").write_text(licence, "utf-8")
        stamp.write_text(cutlass.version, "utf-8")
