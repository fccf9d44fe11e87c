from collections.abc import Sequence

from epkit.sdk import Array

class Failure(Exception):
    args: tuple[str, int]  # The text, and QNN's status, or 0 for a complaint of our own.

class Quantization:
    def __init__(
        self, scales: Sequence[float], offsets: Sequence[int], axis: int | None, bits: int, /
    ) -> None: ...
    @staticmethod
    def of_blocks(
        shape: Sequence[int], scales_and_offsets: Array, bits: int, /
    ) -> Quantization: ...

class Tensor:
    def __init__(
        self,
        name: str,
        role: int,
        type: int,
        shape: Sequence[int],
        quantization: Quantization | None,
        contents: Array | None,
        id: int,
        /,
    ) -> None: ...
    @property
    def id(self) -> int: ...

class Operation:
    def __init__(
        self,
        name: str,
        type: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        scalars: Sequence[tuple[str, int, int]],
        arrays: Sequence[tuple[str, Tensor]],
        /,
    ) -> None: ...

class GraphSettings:
    def __init__(
        self,
        optimization_level: int,
        vtcm_mb: int,
        extended_udma: bool,
        optrace: bool,
        priority: int | None,
        /,
    ) -> None: ...

class Graph:
    def execute(
        self, inputs: list[Array], outputs: list[Array], profiling: int, /
    ) -> list[tuple[int, int, int, str]]: ...
    def binary(self) -> bytes: ...
    def spill_fill_bytes(self) -> int: ...
    def close(self) -> None: ...
    @property
    def is_closed(self) -> bool: ...

class PowerClient:
    def __init__(self, backend: Backend, device_id: int, /) -> None: ...
    def set_clocks(
        self, corner: int, sleep_latency_us: int, scaling: bool, mode: int, /
    ) -> None: ...
    def set_control_latency(self, microseconds: int, /) -> None: ...
    def set_polling(self, microseconds: int, /) -> None: ...
    def abandon(self) -> None: ...

class Backend:
    def __init__(self, path: bytes, backend_id: int, log_level: int, /) -> None: ...
    def open(self, soc: int, /) -> None: ...
    def chips(self) -> dict[int, tuple[int, int]]: ...
    def build_id(self) -> str: ...
    def set_log_level(self, level: int, /) -> None: ...
    def validate(self, operation: Operation, /) -> None: ...
    def compile(
        self,
        operations: Sequence[Operation],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        settings: GraphSettings,
        /,
    ) -> Graph: ...
    def restore(
        self,
        binary: memoryview,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        settings: GraphSettings,
        spill_fill_bytes: int,
        leader: Graph | None,
        /,
    ) -> Graph: ...

def take_messages() -> list[tuple[int, str]]: ...
