from collections.abc import Sequence
from typing import Any

from epkit.sdk import Array

def average_scale(height: int, width: int, /) -> tuple[int, int]: ...
def fingerprint_of(target: str, /) -> int:
    """0 for an unknown name."""

def describe_target(fingerprint: int, /) -> str:
    """JSON. Aborts on an unknown fingerprint."""

def device_fingerprints() -> list[int]:
    """One for each core. Aborts if there is no device."""

def set_least_severity(severity: int, /) -> None: ...
def take_messages() -> list[tuple[int, bytes]]: ...
def write_xmodel(name: str, ops: list[Any], subgraphs: list[Any], /) -> bytes:
    """Aborts on an op that XIR rejects."""

class Model:
    def __init__(self, data: bytes, /) -> None:
        """Aborts on damaged data."""

    def ops(self) -> list[dict[str, Any]]: ...
    def subgraphs(self) -> list[tuple[str, list[str], dict[str, Any]]]: ...

class Runner:
    def __init__(self, model: Model, child: int, library: str, /) -> None:
        """AMD's runner aborts on a damaged subgraph, and later on one for another device."""

    def batch(self) -> int: ...
    def inputs(self) -> list[str]: ...
    def outputs(self) -> list[str]: ...
    def execute(self) -> None: ...
    def run(
        self, inputs: Sequence[Array], outputs: Sequence[Array], count: int, /
    ) -> list[int]: ...
