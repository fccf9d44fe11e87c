"""The parts of onnxruntime's API that `epkit-onnxruntime` has. Import this only to use them."""

from epkit_onnxruntime._devices import (
    OrtEpDevice,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    get_ep_devices,
)
from epkit_onnxruntime._session_views import (
    NativeSession,
    OrtEpAssignedNode,
    OrtEpAssignedSubgraph,
    assigned_subgraphs,
)

__all__ = [
    "NativeSession",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtEpDevice",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "assigned_subgraphs",
    "get_ep_devices",
]
