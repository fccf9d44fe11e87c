"""The buffers that a user has bound to outputs, and when executables may write into them.

Writing into a buffer during a run is safe only if nothing else reads that memory. So a buffer is
used if it overlaps no feed and no other buffer, or if it is exactly one feed, which the user then
wants updated in place. Any other buffer is filled by a copy after the run.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from epkit._runtime.memory import OnDevice, type_and_shape
from epkit.sdk import Array

_MAX_NAMED = 3

Buffer: TypeAlias = Array | OnDevice


class Target(NamedTuple):
    """Where an output is wanted.

    Attributes:
        input: The position of the input that is the same memory, if one is.
        is_read_elsewhere: An earlier step reads that input too, and would compute something else
            if the run were redone after the input has been overwritten.
    """

    buffer: Buffer
    input: int | None
    is_read_elsewhere: bool = False


Targets: TypeAlias = Mapping[int, Target]
"""By the position of the output."""

NO_TARGETS: Targets = MappingProxyType({})


class RecurringTargets(dict[int, Target]):
    """Targets that serve many runs, and so keep how each plan has divided them among its steps."""

    def __init__(self, targets: Targets) -> None:
        super().__init__(targets)
        self.by_plan: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class _Extent(NamedTuple):
    """The bytes from `start` to `end`. Those of different `memory` never overlap."""

    memory: int
    start: int
    end: int

    def overlaps(self, other: _Extent) -> bool:
        return self.memory == other.memory and self.start < other.end and other.start < self.end


class BoundOutputs:
    """A set of buffers, by the position of each one's output among those that a run asks for."""

    def __init__(self, buffers: Mapping[int, Buffer]) -> None:
        self._buffers = buffers
        extents = {position: _extent_of(buffer) for position, buffer in buffers.items()}
        known = sorted((extent, position) for position, extent in extents.items() if extent)
        self._extents = [extent for extent, _ in known]
        self._positions = [position for _, position in known]
        self._by_identity = {id(buffer): position for position, buffer in buffers.items()}
        self._usable = [
            position
            for extent, position in known
            if extent.start < extent.end and _is_writable(buffers[position])
        ]
        pairs = itertools.pairwise(self._extents)
        if len(known) < len(buffers) or any(first.overlaps(second) for first, second in pairs):
            self._usable = []
        self._latest: tuple[object, Targets] = (None, NO_TARGETS)

    def targets(self, inputs: Sequence[Any], outputs: Sequence[int]) -> Targets:
        """The buffers that a plan may write while it reads these inputs.

        `outputs` says where each of the outputs that the run asks for is among the plan's.
        """
        if not self._usable:
            return NO_TARGETS
        shared: dict[int, int] = {}
        blocked: set[int] = set()
        for index, tensor in enumerate(inputs):
            if (position := self._by_identity.get(id(tensor))) is None:
                position = self._find(tensor, blocked)
            if position is not None and shared.setdefault(position, index) != index:
                blocked.add(position)  # It is fed twice.

        # A decoder binds the same dozens of buffers for every token.
        sharing, targets = self._latest
        if sharing != (shared, blocked, outputs):
            free = (position for position in self._usable if position not in blocked)
            targets = RecurringTargets(
                {outputs[each]: Target(self._buffers[each], shared.get(each)) for each in free}
            )
            self._latest = (shared, blocked, outputs), targets
        return targets

    def _find(self, feed: Any, blocked: set[int]) -> int | None:
        """The buffer that is the same tensor as `feed`. Others that overlap it become `blocked`."""
        same = None
        for tensor in (feed,) if type(feed) is np.ndarray else _tensors_in(feed):
            extent = _extent_of(tensor)
            if extent is None:
                blocked.update(self._positions)
                return None
            # The buffers lie apart and in order, so those that overlap it are the last to start.
            index = bisect.bisect_left(self._extents, (extent.memory, extent.end))
            while (index := index - 1) >= 0 and extent.overlaps(self._extents[index]):
                position = self._positions[index]
                is_alike = type_and_shape(tensor) == type_and_shape(self._buffers[position])
                if tensor is feed and self._extents[index] == extent and is_alike:
                    same = position
                else:
                    blocked.add(position)
        return same


def describe_undefined_state(names: Sequence[str]) -> str:
    listed = ", ".join(map(repr, names[:_MAX_NAMED]))
    if len(names) > _MAX_NAMED:
        listed += f" and {len(names) - _MAX_NAMED} more"
    return f"the run was updating {listed} in place, so that state is now undefined"


def _tensors_in(value: Any) -> Iterator[Buffer]:
    if isinstance(value, np.ndarray | OnDevice):
        yield value
    elif isinstance(value, list | dict):
        for element in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(element)


def _extent_of(tensor: Buffer) -> _Extent | None:
    """`None` if the tensor could be anywhere."""
    if isinstance(tensor, np.ndarray):
        if tensor.flags.c_contiguous:  # Much quicker than the general way.
            return _Extent(0, start := tensor.ctypes.data, start + tensor.nbytes)
        return _Extent(0, *np.lib.array_utils.byte_bounds(tensor))
    inner = tensor.tensor
    size = math.prod(inner.shape) * inner.dtype.numpy.itemsize
    if hasattr(inner, "data_ptr"):
        with tensor.provider.guard("data_ptr()"):
            start = int(inner.data_ptr())
        return _Extent(id(tensor.location), start, start + size)
    return None if tensor.is_borrowed else _Extent(id(inner), 0, size)


def _is_writable(buffer: Buffer) -> bool:
    if isinstance(buffer, OnDevice):
        return True
    return bool(buffer.flags.carray) and not buffer.dtype.hasobject
