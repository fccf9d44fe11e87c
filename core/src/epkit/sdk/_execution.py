"""What passes between core and a provider during a run."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from epkit_graph.ir.types import Array, DataType

if TYPE_CHECKING:
    from concurrent.futures import Future

_NOT_CANCELLED = bytes(1)
_EMPTY: Mapping[Any, Any] = MappingProxyType({})


class ProfileLevel(enum.IntEnum):
    """How much is being recorded."""

    OFF = 0
    RUNS = 1
    """Runs, partitions and copies, all of which core times by itself."""
    KERNELS = 2
    """Single kernels too, which providers report through `RunContext.record`."""


class Span(NamedTuple):
    """One timed piece of a provider's work.

    Attributes:
        name: The kernel, or a phase such as `"upload"`.
        start_ns: On the clock of `time.perf_counter_ns()`.
        nodes: The names of the nodes this work computes; several if they were fused.
        inputs: The element type and shape of each input, where known. Likewise `outputs`.
        details: More to show in the trace, as JSON values.
    """

    name: str
    start_ns: int
    duration_ns: int
    nodes: Sequence[str] = ()
    inputs: Sequence[tuple[int, Sequence[int]]] = ()
    outputs: Sequence[tuple[int, Sequence[int]]] = ()
    details: Mapping[str, Any] = MappingProxyType({})


class RunContext:
    """What an executable may know about the run that calls it. Valid during that call.

    Attributes:
        run_id: Unique in the process.
        profiling: Fixed for the whole run.
        cancel_flag: One byte that turns non-zero when the run should stop. Native code can poll it
            through the buffer protocol, without the GIL.
        spans: What has been recorded and not yet collected by core. Likewise `late_spans`.
        config: The entries that the user gave to `RunOptions.add_run_config_entry`.
        output_buffers: Tensors to write outputs into, by the outputs' positions. It is empty unless
            the executable declares `direct_outputs` or `in_place_outputs`.
    """

    __slots__ = (
        "cancel_flag",
        "config",
        "late_spans",
        "output_buffers",
        "profiling",
        "run_id",
        "spans",
    )

    def __init__(
        self,
        run_id: int = 0,
        profiling: ProfileLevel = ProfileLevel.OFF,
        cancel_flag: bytes | bytearray = _NOT_CANCELLED,
    ) -> None:
        self.run_id = run_id
        self.profiling = profiling
        self.cancel_flag = cancel_flag
        self.spans: list[Span] = []
        self.late_spans: tuple[tuple[Future[Sequence[Span]], Callable[[], None]], ...] = ()
        self.output_buffers: Mapping[int, Any] = _EMPTY
        self.config: Mapping[str, str] = _EMPTY

    @property
    def cancelled(self) -> bool:
        """Whether to stop. Long work should look now and then, and raise `Cancelled`."""
        return bool(self.cancel_flag[0])

    def record(self, *spans: Span) -> None:
        """Report timed work. Dropped unless `profiling` is `KERNELS`."""
        if self.profiling >= ProfileLevel.KERNELS:
            self.spans.extend(spans)

    def record_later(self, spans: Future[Sequence[Span]], finish: Callable[[], None]) -> None:
        """Like `record`, for a vendor's profiler that gives its times only when it is stopped.

        Set the future's result at any time, from any thread. Before a profile ends, core calls
        `finish`, which must set it at once. Equal functions of many runs are called only once.
        """
        if self.profiling >= ProfileLevel.KERNELS:
            self.late_spans += ((spans, finish),)


class Executable(Protocol):
    """A compiled partition. A plain function will do.

    Core also looks for these optional members:

    - `close()`: called once, when no run is using the executable.
    - `serialize() -> bytes`: what `epkit_load` needs; this turns the compile cache on. It may
      give a list of buffers instead, which spares joining them. It is called before any run,
      and never on what `epkit_load` gave.
    - `host_inputs`, `host_outputs`: for a provider with device memory, the positions of the inputs
      and outputs that are host arrays all the same, such as shapes.
    - `runs_on`: for a provider that wraps another runtime, a mapping from a node's name to the
      backend that this runtime gave it to. The placement shows it.
    - `direct_outputs`: the positions of the outputs that it can write into a given buffer.
    - `in_place_outputs`: a mapping from the position of an output to that of the input which it
      can be written over.
    - `append_only_outputs`: those of `in_place_outputs` for which a call, finished or not, leaves
      the input such that the same call again gives the same results. Core may redo such a run.

    When the user has bound a buffer to such an output, `context.output_buffers` has it. A buffer
    for an output in place is the very object that is among the inputs. Any other buffer overlaps
    nothing else in the call. If the output has the buffer's type and shape, write it there and
    return that buffer. If not, return a new tensor as usual.
    """

    def __call__(self, inputs: Sequence[Any], context: RunContext, /) -> Sequence[Any]:
        """Compute the partition's outputs from its inputs, both in the partition's order.

        Host tensors are aligned, C-contiguous arrays in native byte order. Inputs must be left
        unchanged. Outputs belong to the caller: they share memory with no input, no other output
        and no later run. The only exceptions are the `context.output_buffers`.

        Raise `InvalidInput`, `OutOfMemory`, `Cancelled`, or a `DeviceError` of some kind. Anything
        that is not an `epkit.Error` is reported as the provider's bug.
        """


class DeviceTensor(abc.ABC):
    """A dense tensor in a device's memory, freed when the last reference to it goes.

    Add `__dlpack__` and `__dlpack_device__` to let other libraries use it in place, and a
    `data_ptr()` that gives its address for `OrtValue.data_ptr`.

    A tensor may be passed to any session's executables and memory on the same `Device`, once the
    memory that it came from has been synchronised. It keeps its own session's state open.
    """

    dtype: DataType
    shape: tuple[int, ...]


class DeviceMemory(abc.ABC):
    """A device's own memory. Core moves tensors through it, at device boundaries only.

    Methods may be called from several threads at once.
    """

    @abc.abstractmethod
    def allocate(self, dtype: DataType, shape: tuple[int, ...]) -> DeviceTensor:
        """A new tensor with undefined contents."""

    @abc.abstractmethod
    def upload(self, source: Array, target: DeviceTensor) -> None:
        """Copy a C-contiguous array to the device. `source` may be reused once this returns."""

    @abc.abstractmethod
    def download(self, source: DeviceTensor, target: Array) -> None:
        """Copy into a C-contiguous array, waiting for the work that computes `source`."""

    def copy(self, source: DeviceTensor, target: DeviceTensor) -> None:
        """Copy within the device. Override this to spare the detour through the host."""
        staging = np.empty(source.shape, source.dtype.numpy)
        self.download(source, staging)
        self.upload(staging, target)

    def synchronize(self) -> None:  # noqa: B027 - a synchronous device has nothing to wait for
        """Wait for all the work that this provider has queued. Core calls it often."""

    def synchronize_device(self) -> None:
        """Wait for other libraries' work on the device too, when the user of a binding asks."""
        self.synchronize()

    def from_dlpack(self, tensor: object) -> DeviceTensor | None:
        """Wrap another library's tensor without a copy, or give `None` if it lives elsewhere."""
        return None

    def from_pointer(
        self, address: int, dtype: DataType, shape: tuple[int, ...]
    ) -> DeviceTensor | None:
        """Wrap memory that the user owns, for `IOBinding`, or give `None` if it cannot be."""
        return None
