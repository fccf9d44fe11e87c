"""Standing in for onnxruntime, under programs that cannot be edited.

The folder `on-path` holds a package named `onnxruntime`, which no import finds until `install`
puts that folder first on the path. Its metadata is an `.egg-info` file, because the build
leaves out any folder named `.dist-info`.
"""

from __future__ import annotations

import os
import sys

from epkit.errors import InvalidOption
from epkit_onnxruntime._libraries import installed

_FOLDER = installed("on-path")


def install(profile: str | os.PathLike[str] | None) -> None:
    """See `epkit.compat.install`."""
    imported = sys.modules.get("onnxruntime")
    if imported is not None and not (getattr(imported, "__file__", None) or "").startswith(_FOLDER):
        raise InvalidOption(
            "the real onnxruntime is already imported, so epkit cannot stand in for it; call "
            "epkit.compat.install() before whatever imports it, or use `epkit exec`"
        )
    if profile is not None:
        from epkit_onnxruntime import _profiling

        _profiling.request(profile)
        if imported is not None:
            _profiling.start_if_requested()
    sys.path[:] = _first_on(sys.path)
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(
        _first_on(inherited.split(os.pathsep) if inherited else [])
    )


def native_environment() -> dict[str, str]:
    from epkit_onnxruntime import _preloading  # Python programs start without ctypes.

    return _preloading.environment()


def _first_on(path: list[str]) -> list[str]:
    return [_FOLDER, *(entry for entry in path if entry != _FOLDER)]
