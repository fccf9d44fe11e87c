from collections.abc import Sequence

from epkit.sdk import Array

class Failure(Exception): ...

class Tensor:
    def __init__(
        self,
        name: str,
        role: int,
        type: int,
        shape: Sequence[int],
        scales_and_offsets: Sequence[tuple[float, int]],
        axis: int | None,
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

class Graph:
    def execute(
        self, inputs: list[Array], outputs: list[Array], profile_level: int, /
    ) -> list[tuple[int, int, int, str]]: ...
    def binary(self) -> bytes: ...
    def close(self) -> None: ...

class PowerVote: ...

class Backend:
    def __init__(self, path: bytes, backend_id: int, soc: int, log_level: int, /) -> None: ...
    def build_id(self) -> str: ...
    def set_log_level(self, level: int, /) -> None: ...
    def vote(self, corner: int, sleep_latency_us: int, scaling: bool, /) -> PowerVote: ...
    def validate(self, operation: Operation, /) -> int: ...
    def compile(
        self,
        operations: Sequence[Operation],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        optimization_level: int,
        vtcm_mb: int,
        /,
    ) -> Graph: ...
    def restore(
        self, binary: memoryview, inputs: Sequence[Tensor], outputs: Sequence[Tensor], /
    ) -> Graph: ...

def take_messages() -> list[tuple[int, str]]: ...
