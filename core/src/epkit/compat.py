"""Standing in for onnxruntime, under programs that cannot be edited."""

from __future__ import annotations

import os

__all__ = ["install", "native_environment"]


def install(*, profile: str | os.PathLike[str] | None = None) -> None:
    """Make `import onnxruntime` give epkit, in this process and in those it starts.

    Needs the distribution `epkit-onnxruntime`. Raises `InvalidOption` if the real onnxruntime is
    already imported.

    Args:
        profile: Trace every session into this file, from the first import of `onnxruntime`. Each
            new interpreter writes a file of its own, with its process id in the name. A file
            that exists must be an earlier trace.
    """
    from epkit_onnxruntime import _stand_in

    _stand_in.install(profile)


def native_environment() -> dict[str, str]:
    """The variables with which a program that uses onnxruntime's C API runs on epkit.

    Add them to the environment of the process that you start. Raises `InvalidOption`, with the
    remedy, if this Python cannot run inside another program.
    """
    from epkit_onnxruntime import _stand_in

    return _stand_in.native_environment()
