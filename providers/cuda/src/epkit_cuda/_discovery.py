"""Whether there is a GPU to use.

A process that has started CUDA cannot use it in a forked child, so a subprocess asks the driver.
The modules for that and for the toolchain are slow to import, so they load only if a driver exists.
"""

from __future__ import annotations

import ctypes
import functools
import json
import os
import sys
from typing import Any

from epkit.sdk import Device, Unavailable, reraise_interruption
from epkit_cuda._probe import DRIVER

_OLDEST_ARCHITECTURE = 80
_NO_DEVICE = 100
_PROBE_SECONDS = 60
_CHECK_DRIVER = "check that `nvidia-smi` lists the GPU, and that CUDA_VISIBLE_DEVICES allows it"


def find_device(ordinal: int) -> Device | Unavailable:
    survey = _survey(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if isinstance(survey, Unavailable):
        return survey
    from epkit_cuda._compiler.toolchain import INSTALL, find_toolchain

    toolchain = find_toolchain()
    if isinstance(toolchain, Unavailable):
        return toolchain

    gpus, driver = survey["gpus"], survey["driver"]
    if driver // 1000 < toolchain.major:
        cause = f"the driver is for CUDA {driver // 1000}.{driver % 1000 // 10}, and the installed "
        return Unavailable(f"{cause}packages for {toolchain.major}", f"update it, or {INSTALL}")
    if ordinal >= len(gpus):
        return Unavailable(f"device_id is {ordinal}, of {len(gpus)} visible GPUs", _CHECK_DRIVER)
    name, architecture = gpus[ordinal]["name"], gpus[ordinal]["architecture"]
    if architecture < _OLDEST_ARCHITECTURE:
        cause = f"{name} is sm_{architecture}, and the kernels need sm_{_OLDEST_ARCHITECTURE}"
        return Unavailable(cause, "use an Ampere GPU or a later one")
    identity = f"sm_{architecture} {toolchain.identity}"
    return Device(f"{name} (sm_{architecture})", identity=identity, kind="gpu", index=ordinal)


@functools.cache
def _survey(visible_devices: str | None) -> dict[str, Any] | Unavailable:
    """Run the probe. It inherits `visible_devices`, which is an argument only to key the cache."""
    try:
        ctypes.CDLL(DRIVER)
    except OSError:
        reraise_interruption()
        return Unavailable(
            f"there is no NVIDIA driver ({DRIVER} cannot be loaded)",
            "install the driver; in a container, also pass the GPU in",
        )
    import subprocess

    command = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "_probe.py")]
    try:
        answer = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
            check=True,
        )
        survey: dict[str, Any] = json.loads(answer.stdout)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        reraise_interruption()
        return Unavailable(f"the driver could not be asked for its GPUs: {error}", _CHECK_DRIVER)
    if survey.get("code") == _NO_DEVICE:
        return Unavailable("the NVIDIA driver sees no GPU", _CHECK_DRIVER)
    if "code" in survey:
        return Unavailable(f"{survey['failed']} gave CUDA error {survey['code']}", _CHECK_DRIVER)
    return survey
