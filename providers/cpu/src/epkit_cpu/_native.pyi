from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from epkit.sdk import Array, Span

_Operand: TypeAlias = int | Array | None

MAX_RANK: int
MIN_BFLOAT16_DEPTH: int

class Workspace:
    """The settings and the idle memory that a session's programs share."""

    def __init__(self, threads: int, keep_memory: bool, flush_subnormals: bool, /) -> None: ...
    def trim(self) -> None: ...
    def close(self) -> None: ...

class Program:
    """Steps over numbered slots. The inputs are the first slots; each output takes the next."""

    def __init__(self, input_count: int, /) -> None: ...
    def add(
        self,
        kernel: str,
        attributes: dict[str, Any],
        inputs: list[_Operand],
        output_count: int,
        node: bytes,
        label: Span,
        packed: list[Array] | None,
        /,
    ) -> tuple[list[Array], list[int]] | None:
        """Gives what the kernel packed, if anything, and the inputs which that replaces.

        Given those arrays as `packed`, the kernel uses them in place and packs nothing.
        """

    def finish(self, outputs: list[_Operand], nested: bool, /) -> None: ...
    def output_count(self) -> int: ...
    def in_place_outputs(self) -> list[tuple[int, int, bool]]:
        """Each output that can be written over an input: the two positions, and `append_only`."""

    def run(
        self,
        workspace: Workspace,
        inputs: tuple[Any, ...],
        cancel_flag: bytes | bytearray,
        recorder: Callable[[list[Span], int], None] | None,
        output_buffers: Mapping[int, Array] | None,
        /,
    ) -> list[Any]:
        """`recorder` gets each step's label with its times and shapes, and how many it dropped."""

def build_id() -> bytes: ...
def kernel_names() -> list[str]: ...
def pool_size() -> int: ...
def instruction_sets() -> list[str]: ...
def select_instruction_set(name: str, /) -> bool: ...
def has_bfloat16() -> bool:
    """Whether the chosen instruction set can multiply bfloat16 on this processor."""

def has_fast_bfloat16() -> bool: ...
def cgroup_limits(membership: str, mount: str, /) -> tuple[int, int]: ...
