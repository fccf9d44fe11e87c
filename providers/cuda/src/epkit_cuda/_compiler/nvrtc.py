"""Compiling sources to cubins."""

from __future__ import annotations

import functools
import hashlib
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuda.bindings import nvrtc

from epkit.sdk import DeviceError, Unavailable
from epkit_cuda._compiler import cache
from epkit_cuda._compiler.cache import Cubin
from epkit_cuda._compiler.toolchain import KERNELS, Toolchain, find_toolchain
from epkit_cuda._log import logger
from epkit_toolkit import narrow_path, usable_processors

# Line information changes no instruction, and lets profilers and debuggers show the source.
_OPTIONS = ("-std=c++17", "-default-device", "-DNDEBUG", "-lineinfo", "--ptxas-options=-v")
_OWN_INCLUDE = re.compile(r'#include "(.+)"')
_MAX_WORKERS = 8  # A CUTLASS kernel takes about half a gigabyte to compile.


def known_architectures() -> list[int]:
    try:
        (architectures,) = _call(nvrtc.nvrtcGetSupportedArchs)
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"NVRTC cannot be loaded: {error}") from error
    return list(architectures)


def target_for(architecture: int) -> int:
    """The newest architecture that NVRTC knows, and whose machine code runs on this one."""
    family = architecture - architecture % 10
    fitting = [known for known in known_architectures() if family <= known <= architecture]
    if not fitting:
        raise DeviceError(f"this NVRTC is too old for sm_{architecture} ({_toolchain().identity})")
    return max(fitting)


def compile_all(sources: Iterable[str], architecture: int) -> dict[str, Cubin]:
    """A cubin for each source. Those that are not on disk are compiled in parallel."""
    keys = {source: _key(source, architecture) for source in sources}
    cubins = {source: cubin for source, key in keys.items() if (cubin := cache.load(key))}
    missing = [source for source in keys if source not in cubins]
    if not missing:
        return cubins

    def compile_and_keep(source: str) -> Cubin:
        cubin = _compile(source, architecture)
        cache.store(keys[source], cubin)
        return cubin

    start = time.monotonic()
    with ThreadPoolExecutor(min(usable_processors(), _MAX_WORKERS)) as workers:
        cubins.update(zip(missing, workers.map(compile_and_keep, missing), strict=True))
    seconds = time.monotonic() - start
    logger.info("compiled %d kernels for sm_%d in %.1f s", len(missing), architecture, seconds)
    _prune_once()
    return cubins


_prune_once = functools.cache(cache.prune)


def _toolchain() -> Toolchain:
    toolchain = find_toolchain()
    if isinstance(toolchain, Unavailable):
        raise DeviceError(f"{toolchain.cause}; {toolchain.remedy}")
    return toolchain


def _key(source: str, architecture: int) -> str:
    # The loaded library may not be the one from the wheel.
    version = _call(nvrtc.nvrtcVersion)
    parts = (_fingerprint(source), architecture, _OPTIONS, version, _toolchain().identity)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _fingerprint(text: str) -> str:
    """A digest of a source and of all our files that it includes."""
    included = map(_fingerprint_of_file, _OWN_INCLUDE.findall(text))
    return hashlib.sha256("".join([text, *included]).encode()).hexdigest()


@functools.cache
def _fingerprint_of_file(name: str) -> str:
    return _fingerprint((KERNELS / name).read_text("utf-8"))


def _compile(source: str, architecture: int) -> Cubin:
    options = [each.encode() for each in (f"-arch=sm_{architecture}", *_OPTIONS)]
    try:
        options += [b"-I" + narrow_path(folder) for folder in _toolchain().include_folders]
    except OSError as error:
        raise DeviceError(f"NVRTC cannot be given its headers: {error}") from error
    if _call(nvrtc.nvrtcVersion) >= [12, 9]:
        options.append(b"--no-cache")  # Else it starts the driver, for a cache that we do not need.
    (program,) = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.replace(b"\0", b"").decode(errors="replace")
        logger.debug("NVRTC, for\n%s\nsaid\n%s", source, text)
        if status:
            raise DeviceError(f"a kernel does not compile ({status.name}): {text[:2000]}")
        return Cubin(_read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: object, get_size: Any, get_contents: Any) -> bytes:
    (size,) = _call(get_size, program)
    contents = bytearray(size)
    _call(get_contents, program, contents)
    return bytes(contents)


def _call(function: Any, *arguments: object) -> list[Any]:
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} gave {status.name}")
    return list(results)
