"""onnxruntime's providers other than the CPU's: finding them, and what is known of some."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from epkit import sdk
from epkit_ort import _library
from epkit_ort._errors import cause_of
from epkit_ort._options import SUFFIX, Options, short_name

CPU = "CPUExecutionProvider"

_PLUGIN_PACKAGES = ("onnxruntime_ep_{}", "onnxruntime_{}")
_NPUS = frozenset({"qnn", "vitisai"})
_ON_THE_HOST = frozenset({"dnnl", "xnnpack"})

_registered: dict[str, str] = {}
"""The paths of the plugin libraries that were registered from here, by provider."""
_lock = threading.Lock()


class Accelerator(NamedTuple):
    """One of onnxruntime's providers, by the name that onnxruntime has for it.

    Attributes:
        device: onnxruntime's object for a plugin's device. One that is built in has `None`.
    """

    name: str
    options: Mapping[str, str]
    device: Any

    def options_for(self, digest: str, *, profiling: bool) -> dict[str, str]:
        """The options with which to compile the model that has this digest."""
        options = dict(self.options)
        if short_name(self.name) == "vitisai":
            if profiling:
                options["ai_analyzer_profiling"] = "True"
            # The key names one compiled graph, and a session may have several partitions.
            for key in options.keys() & {"cache_key", "cacheKey"}:
                options[key] += f"_{digest}"
        return options

    @property
    def precision(self) -> sdk.Precision:
        """The least that the vendor's documentation allows with these options."""
        name = short_name(self.name)
        if self._is_on("trt_int8_enable"):
            return "int8"
        if name == "vitisai" or self._is_on("trt_bf16_enable"):
            return "bfloat16"
        if name == "openvino":
            return "model" if self.options.get("precision") in ("FP32", "ACCURACY") else "bfloat16"
        if name in ("qnn", "coreml") or self._is_on("trt_fp16_enable", "migraphx_fp16_enable"):
            return "float16"
        if name in ("tensorrt", "nvtensorrtrtx") or (name == "cuda" and self._uses_tf32):
            return "tf32"
        return "model"

    @property
    def _uses_tf32(self) -> bool:
        return "use_tf32" not in self.options or self._is_on("use_tf32")

    def _is_on(self, *keys: str) -> bool:
        return any(self.options.get(key, "").lower() in ("1", "true") for key in keys)


def find(options: Options) -> list[Accelerator] | sdk.Unavailable:
    """The providers that the options name, with their plugin libraries registered."""
    accelerators = []
    for position, wanted in enumerate(options.providers):
        name = _provide(wanted, options.library if position == 0 else None, _PLUGIN_PACKAGES)
        if isinstance(name, sdk.Unavailable):
            return name
        devices = _plugin_devices(name) or [None]
        if options.device not in range(len(devices)):
            raise sdk.InvalidOption(f"`device` must be from 0 to {len(devices) - 1} for {name}")
        accelerators.append(Accelerator(name, options.passed_to(wanted), devices[options.device]))
    return accelerators


def on_offer(wanted: Iterable[str]) -> list[str]:
    """Those that are built in, and those of `wanted` that an `onnxruntime_ep_` package has.

    Qualcomm's package is named otherwise, and must be asked for: its device may be a simulator.
    """
    plugins = (name for name in wanted if _plugin_package(name, _PLUGIN_PACKAGES[:1]))
    found = [_provide(name, None, _PLUGIN_PACKAGES[:1]) for name in plugins]
    built_in = [name for name in _available() if name not in _registered and name.endswith(SUFFIX)]
    return [*built_in, *(name for name in found if isinstance(name, str))]


def device_of(accelerators: Sequence[Accelerator]) -> sdk.Device:
    runtime = _library.load()
    names = tuple(each.name for each in accelerators)
    build = f"onnxruntime {runtime.get_version_string()}"
    plugins = [
        (each.ep_metadata.get("version"), each.device.vendor_id, each.device.device_id)
        for each in (accelerator.device for accelerator in accelerators)
        if each is not None
    ]
    kinds = set(map(short_name, names)) - _ON_THE_HOST
    return sdk.Device(
        f"{' and '.join(names)} of {build}" if names else build,
        identity=f"{build} {plugins}",
        kind="npu" if kinds & _NPUS else "gpu" if kinds else "cpu",
        precision=next(
            (each.precision for each in accelerators if each.precision != "model"), None
        ),
        accelerators=names,
    )


def operators_of(accelerators: Iterable[Accelerator]) -> frozenset[tuple[str, str]]:
    """The domains and names of their kernels. One that compiles whole graphs lists none."""
    runtime, names = _library.load(), {each.name for each in accelerators}
    kernels = [each for each in runtime.get_all_opkernel_def() if each.provider in names]
    for name in names & _registered.keys():
        # Older releases cannot tell, nor can a provider that does not start without options.
        with contextlib.suppress(AttributeError, RuntimeError):
            kernels += runtime.get_registered_ep_kernel_defs(name)
    return frozenset((each.domain, each.op_name) for each in kernels)


def _provide(wanted: str, library: str | None, packages: Sequence[str]) -> str | sdk.Unavailable:
    """onnxruntime's name for a provider, once that can be used."""
    with _lock:
        known = next(
            (name for name in _available() if short_name(name) == short_name(wanted)), None
        )
        if library is not None:
            library = os.path.abspath(library)
            if known is not None and _registered.get(known, library) != library:
                raise sdk.InvalidOption(f"{known} is already loaded, from {_registered[known]}")
        if known is not None:
            return known
        if library is not None:
            return _register(wanted, library)
        if (package := _plugin_package(wanted, packages)) is not None:
            plugin = importlib.import_module(package)
            return _register(plugin.get_ep_name(), plugin.get_library_path())
        return sdk.Unavailable(
            f"the installed onnxruntime has no provider {wanted!r}, only {[*_available(), CPU]}",
            "install a build of onnxruntime or a plugin package that has it, or give its `library`",
        )


def _register(name: str, library: str) -> str | sdk.Unavailable:
    runtime, before = _library.load(), _available()
    try:
        runtime.register_execution_provider_library(name, library)
    except Exception as error:
        sdk.reraise_interruption()
        cause = f"onnxruntime cannot load {library}: {cause_of(error)}"
        return sdk.Unavailable(cause, "give a plugin library that was built for this onnxruntime")
    added = [each for each in _available() if each not in before]
    _registered.update(dict.fromkeys(added, library))
    for each in added:
        if short_name(each) == short_name(name):
            return each
    if added:
        raise sdk.InvalidOption(f"{library} has the providers {added}, and not {name!r}")
    runtime.unregister_execution_provider_library(name)
    return sdk.Unavailable(f"{name} found no device", "install the device's driver")


def _available() -> list[str]:
    runtime = _library.load()
    names = [*runtime.get_available_providers(), *(d.ep_name for d in runtime.get_ep_devices())]
    # Azure's provider is in every build, and only calls a service.
    return [name for name in dict.fromkeys(names) if name not in (CPU, "AzureExecutionProvider")]


def _plugin_devices(name: str) -> list[Any]:
    devices = _library.load().get_ep_devices()
    return [each for each in devices if each.ep_name == name and "library_path" in each.ep_metadata]


def _plugin_package(provider: str, patterns: Sequence[str]) -> str | None:
    packages = (pattern.format(short_name(provider)) for pattern in patterns)
    return next((p for p in packages if p.isidentifier() and importlib.util.find_spec(p)), None)
