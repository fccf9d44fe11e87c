"""All that a provider may import. The contract itself is in `epkit.sdk.hookspecs`."""

from epkit.errors import (
    Cancelled,
    CompileError,
    DeviceError,
    DeviceLost,
    DeviceRestarted,
    Error,
    InvalidInput,
    InvalidModel,
    InvalidOption,
    OutOfMemory,
    OutOfRange,
)
from epkit.sdk._description import (
    API_VERSION,
    Description,
    Device,
    Precision,
    Settings,
    Unavailable,
)
from epkit.sdk._execution import (
    DeviceMemory,
    DeviceTensor,
    Executable,
    ProfileLevel,
    RunContext,
    Span,
)
from epkit.sdk._logging import get_logger
from epkit.sdk._placement import Claim, Partition, Refusal
from epkit.sdk.hookspecs import hookimpl
from epkit_graph.ir.graph import Graph, Node, Value
from epkit_graph.ir.types import (
    Array,
    DataType,
    Dim,
    MapType,
    OptionalType,
    SequenceType,
    Shape,
    TensorType,
    ValueType,
)
from epkit_graph.support.interruptions import reraise_interruption

__all__ = [
    "API_VERSION",
    "Array",
    "Cancelled",
    "Claim",
    "CompileError",
    "DataType",
    "Description",
    "Device",
    "DeviceError",
    "DeviceLost",
    "DeviceMemory",
    "DeviceRestarted",
    "DeviceTensor",
    "Dim",
    "Error",
    "Executable",
    "Graph",
    "InvalidInput",
    "InvalidModel",
    "InvalidOption",
    "MapType",
    "Node",
    "OptionalType",
    "OutOfMemory",
    "OutOfRange",
    "Partition",
    "Precision",
    "ProfileLevel",
    "Refusal",
    "RunContext",
    "SequenceType",
    "Settings",
    "Shape",
    "Span",
    "TensorType",
    "Unavailable",
    "Value",
    "ValueType",
    "get_logger",
    "hookimpl",
    "reraise_interruption",
]
