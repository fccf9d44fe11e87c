"""An ONNX inference runtime whose every backend is a plugin.

Start with `InferenceSession`. Providers are written against `epkit.sdk`.
"""

from typing import TYPE_CHECKING

import lazy_loader

from epkit import compat
from epkit._api.binding import IOBinding
from epkit._api.edits import set_seed
from epkit._api.no_ops import (
    disable_telemetry_events,
    enable_telemetry_events,
    preload_dlls,
    set_default_logger_verbosity,
)
from epkit._api.node_arg import NodeArg
from epkit._api.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    set_default_logger_severity,
)
from epkit._api.session import InferenceSession
from epkit._api.values import OrtValue
from epkit._planning.interface import ModelMetadata
from epkit._planning.placement import (
    Copy,
    Declined,
    DroppedClaim,
    Fallback,
    Move,
    Obstacle,
    PartitionTiming,
    PlacedNode,
    PlacedPartition,
    Placement,
    RefusalGroup,
)
from epkit._plugins.registry import register_provider, unregister_provider
from epkit._plugins.status import (
    ProviderStatus,
    get_all_providers,
    get_available_providers,
    get_device,
    list_providers,
    provider_status,
)
from epkit._runtime.statistics import ProviderStats, RunInfo
from epkit.errors import (
    AttachError,
    Cancelled,
    CompileError,
    CompileWarning,
    DeviceError,
    DeviceLost,
    DeviceRestarted,
    Error,
    FallbackError,
    FallbackWarning,
    InvalidInput,
    InvalidModel,
    InvalidOption,
    ModelNotFound,
    OutOfMemory,
    OutOfRange,
    ProfileError,
    ProviderError,
    SessionClosed,
    ThrashingWarning,
    UnsupportedModel,
    WriteError,
)
from epkit.sdk import ProfileLevel

if TYPE_CHECKING:
    from epkit._api.bridge import (
        OrtEpAssignedNode,
        OrtEpAssignedSubgraph,
        OrtEpDevice,
        OrtHardwareDevice,
        OrtHardwareDeviceType,
        get_ep_devices,
    )
    from epkit._api.compiling import compile
    from epkit._api.model_files import model_files
    from epkit.diagnostics import Profile
else:
    # Most programs use none of these, and start sooner without them.
    __getattr__ = lazy_loader.attach(
        __name__,
        submod_attrs={
            "diagnostics": ["Profile"],
            "_api.bridge": [
                "OrtEpAssignedNode",
                "OrtEpAssignedSubgraph",
                "OrtEpDevice",
                "OrtHardwareDevice",
                "OrtHardwareDeviceType",
                "get_ep_devices",
            ],
            "_api.compiling": ["compile"],
            "_api.model_files": ["model_files"],
        },
    )[0]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "AttachError",
    "Cancelled",
    "CompileError",
    "CompileWarning",
    "Copy",
    "Declined",
    "DeviceError",
    "DeviceLost",
    "DeviceRestarted",
    "DroppedClaim",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "Fallback",
    "FallbackError",
    "FallbackWarning",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidInput",
    "InvalidModel",
    "InvalidOption",
    "ModelMetadata",
    "ModelNotFound",
    "Move",
    "NodeArg",
    "Obstacle",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtEpDevice",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtValue",
    "OutOfMemory",
    "OutOfRange",
    "PartitionTiming",
    "PlacedNode",
    "PlacedPartition",
    "Placement",
    "Profile",
    "ProfileError",
    "ProfileLevel",
    "ProviderError",
    "ProviderStats",
    "ProviderStatus",
    "RefusalGroup",
    "RunInfo",
    "RunOptions",
    "SessionClosed",
    "SessionOptions",
    "ThrashingWarning",
    "UnsupportedModel",
    "WriteError",
    "__version__",
    "compat",
    "compile",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_ep_devices",
    "list_providers",
    "model_files",
    "preload_dlls",
    "provider_status",
    "register_provider",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
    "unregister_provider",
]
