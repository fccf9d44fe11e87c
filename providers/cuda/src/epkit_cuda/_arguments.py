"""The geometry and the arguments of a plan's launches, as one array of 8-byte words."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from epkit.sdk import Array
from epkit_cuda._device.launching import Call, Calls
from epkit_cuda._tracing.launches import Argument, Launch, Special
from epkit_cuda._tracing.symbols import Tape, is_symbol, simplest
from epkit_cuda._tracing.tensors import Buffer, Tensor


class Arguments:
    """Most words are fixed. To the others a run adds a number from the tape, an address, or both.

    Args:
        entries: For the memory that each run provides, its place in that run's table of addresses.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        functions: Sequence[Any],
        entries: Mapping[object, int],
        tape: Tape,
    ) -> None:
        members: list[Argument] = []
        calls = []
        for launch, function in zip(launches, functions, strict=True):
            start, arguments = len(members), []
            members += (launch.blocks, *launch.block)
            for argument in launch.arguments:
                arguments.append(len(members))
                members += flattened(argument)
            calls.append(Call(function, launch.kernel.shared_bytes, start, arguments))

        fixed = np.zeros(len(members), np.int64)
        terms = np.zeros((2, len(members)), np.intp)
        slots: dict[int, int] = {}
        first_slot = 2 + max(entries.values())
        for at, member in enumerate(members):
            place = member.buffer if isinstance(member, Tensor) else member
            if isinstance(place, Buffer | Special) and place in entries:
                terms[0, at] = 1 + entries[place]
            if is_symbol(word := simplest(_word(member))):
                terms[1, at] = slots.setdefault(tape.slot(word), first_slot + len(slots))
            else:
                fixed[at] = word
        self.calls = Calls(calls, fixed, terms)
        self._slots = list(slots)

    def table(self, numbers: Sequence[int], addresses: Sequence[int]) -> Array:
        """What `calls` need for a run: a zero, its addresses, and some of its numbers."""
        return np.array([0, *addresses, *[numbers[slot] for slot in self._slots]], np.int64)


def flattened(argument: Argument) -> Iterator[Argument]:
    if isinstance(argument, tuple | list):
        for member in argument:
            yield from flattened(member)
    else:
        yield argument


def _word(member: Argument) -> int:
    """An argument as 8 bytes. A kernel that declares a narrower type reads the low ones."""
    if isinstance(member, int):
        return member
    if isinstance(member, Tensor):
        start = member.buffer.storage.address if member.buffer.storage else 0
        return start + member.offset * member.dtype.numpy.itemsize
    if isinstance(member, float):
        try:
            return int.from_bytes(struct.pack("<f", member), "little")
        except OverflowError:
            return _word(member * math.inf)
    assert member is None or isinstance(member, Special), member
    return 0
