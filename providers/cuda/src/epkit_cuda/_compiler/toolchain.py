"""NVRTC and its headers, as their wheels install them."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from epkit.sdk import Unavailable

INSTALL = 'install "epkit[cuda]" for CUDA 13, or "epkit[cuda12]" for CUDA 12'

KERNELS = Path(__file__).parent.parent / "kernels"
_CUTLASS = KERNELS.parent / "third_party" / "cutlass"

# For each major version of CUDA: the distributions it takes, and the headers that each brings.
_DISTRIBUTIONS = {
    13: {
        "nvidia-cuda-nvrtc": None,
        "nvidia-cuda-runtime": "nvidia/cu13/include",
        "nvidia-cuda-cccl": "nvidia/cu13/include/cccl",
        "nvidia-cuda-crt": "nvidia/cu13/include",
    },
    12: {
        "nvidia-cuda-nvrtc-cu12": None,
        "nvidia-cuda-runtime-cu12": "nvidia/cuda_runtime/include",
        "nvidia-cuda-cccl-cu12": "nvidia/cuda_cccl/include",
        "nvidia-cuda-nvcc-cu12": "nvidia/cuda_nvcc/include",
    },
}


@dataclass(frozen=True)
class Toolchain:
    """`identity` names the versions of the compiler and of all headers that are not ours."""

    major: int
    identity: str
    include_folders: tuple[Path, ...]


@functools.cache
def find_toolchain() -> Toolchain | Unavailable:
    try:
        bindings = metadata.version("cuda-bindings")
        major = int(bindings.partition(".")[0])
        if major not in _DISTRIBUTIONS:
            return Unavailable(f"cuda-bindings {bindings} is not for CUDA 12 or 13", INSTALL)
        found = {name: metadata.distribution(name) for name in _DISTRIBUTIONS[major]}
    except metadata.PackageNotFoundError as missing:
        return Unavailable(f"the package {missing.name} is not installed", INSTALL)
    if not (_CUTLASS / "VERSION").is_file():
        return Unavailable("epkit-cuda was installed without CUTLASS's headers", INSTALL)

    versions = [f"{name} {distribution.version}" for name, distribution in found.items()]
    versions.append(f"cutlass {(_CUTLASS / 'VERSION').read_text('utf-8')}")
    folders = [
        Path(str(found[name].locate_file(folder)))
        for name, folder in _DISTRIBUTIONS[major].items()
        if folder
    ]
    return Toolchain(major, ", ".join(versions), (KERNELS, _CUTLASS / "include", *folders))
