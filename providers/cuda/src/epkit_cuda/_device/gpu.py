"""One GPU, as all the sessions of a process share it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

from cuda.bindings import driver

from epkit.sdk import DeviceError, DeviceLost
from epkit_cuda._compiler import nvrtc
from epkit_cuda._compiler.kernels import Kernel

LEGACY_STREAM = 1
"""The default stream, to both the driver and DLPack."""

# After one of these, the driver refuses all further work in the process.
_STICKY = frozenset({214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})
_OUT_OF_MEMORY = 2


class DeviceFull(DeviceError):
    """The GPU's memory, or the session's share of it, is used up."""


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """Call the driver and check its status. Returns the call's result, if it has one."""
    status, *results = function(*arguments)
    if status:
        raise failure(function.__name__, status)
    return results[0] if results else None


def failure(doing: str, status: Any) -> DeviceError:
    cause = f"{doing} gave {status.name}"
    if status in _STICKY:
        return DeviceLost(cause)
    return DeviceFull(cause) if status == _OUT_OF_MEMORY else DeviceError(cause)


class Gpu:
    """The primary context, which other libraries share too, and the kernels loaded into it."""

    def __init__(self, ordinal: int) -> None:
        call(driver.cuInit, 0)
        device = call(driver.cuDeviceGet, ordinal)

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call(driver.cuDeviceGetAttribute, which, device))

        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.ordinal = ordinal
        self.architecture = nvrtc.target_for(10 * major + minor)
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self._context = call(driver.cuDevicePrimaryCtxRetain, device)
        self._process = os.getpid()
        self._modules: dict[str, Any] = {}
        self._functions: dict[Kernel, Any] = {}
        self._loading = threading.Lock()

    def __enter__(self) -> None:
        """Make the context current, and afterwards leave the thread as it was."""
        call(driver.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def functions(self, kernels: Iterable[Kernel]) -> list[Any]:
        """The driver's handle for each kernel. Those that are new are compiled and loaded."""
        wanted = list(kernels)
        if new := set(wanted).difference(self._functions):
            with self._loading, self:
                self._load(new)
        return [self._functions[kernel] for kernel in wanted]

    def release(self, action: Callable[..., Any], argument: object) -> None:
        """Let go of something. Finalisers call this at any time, even after a fault or a fork."""
        if os.getpid() == self._process:
            with contextlib.suppress(DeviceError), self:
                action(argument)

    def _load(self, kernels: set[Kernel]) -> None:
        sources = {kernel.source for kernel in kernels}.difference(self._modules)
        for source, cubin in nvrtc.compile_all(sources, self.architecture).items():
            self._modules[source] = call(driver.cuModuleLoadData, cubin.image)
        allowance = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for kernel in kernels:
            module = self._modules[kernel.source]
            function = call(driver.cuModuleGetFunction, module, kernel.name.encode())
            if kernel.shared_bytes:
                call(driver.cuFuncSetAttribute, function, allowance, kernel.shared_bytes)
            self._functions[kernel] = function


_opened: dict[int, Gpu] = {}


def open_gpu(ordinal: int) -> Gpu:
    return _opened.get(ordinal) or _opened.setdefault(ordinal, Gpu(ordinal))
