"""Giving each value a slot, and each operation its steps: its call and the copies before it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from epkit.sdk import Array, CompileError, DataType, DeviceMemory, DeviceTensor, Node, Value
from epkit_graph.ops.table import compute_shape_arithmetic, is_shape_arithmetic, reads_only_a_shape
from epkit_graph.support.frozen import frozen
from epkit_graph.support.sharing import once_per_weight
from epkit_toolkit._steps.listing import Listing, Operation, entry_for
from epkit_toolkit._support.entry import Entry


@frozen(slots=True, eq=False)
class Step:
    """One call in a `StepList`.

    Attributes:
        name: The node's operator, or `"upload"` or `"download"` for a copy that the node needs.
        nodes: The names of the partition's nodes that it computes; several if they were fused.
        call: Takes the contents of the `inputs`, and the run's `context` by name if
            `takes_context`. It gives a result for each output, or the result itself if there is
            just one and not `gives_several`.
        inputs: Slots. `None` stands for an absent operand. Likewise `outputs`.
        dtypes: For each output, its element type if it is a host array and that is known.
        on_device: Its results are in device memory.
        views: Those may share memory with an input.
        releases: The slots that no later step reads.
    """

    name: str
    node: Node
    nodes: tuple[str, ...]
    call: Callable[..., Any]
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    dtypes: tuple[np.dtype[Any] | None, ...] = (None,)
    on_device: bool = False
    takes_context: bool = False
    gives_several: bool = False
    views: bool = False
    releases: tuple[int, ...] = ()


class Schedule:
    """A value has one slot for each side, host or device, on which it is needed.

    Attributes:
        initial: What each slot holds when a run starts. The first ones are for the inputs.
        constants: For each that is kept on the host, one that holds its contents in memory.
        uploads: While these are held, other schedules on this memory use the same tensors.
        outputs: The slots of the listing's outputs.
    """

    def __init__(
        self,
        listing: Listing,
        entries: Mapping[str, Entry],
        memory: DeviceMemory | None,
        state: object,
    ) -> None:
        self._entries, self._memory, self._state = entries, memory, state
        self._slots: dict[tuple[Value, bool], int] = {}
        self._home: dict[Value, bool] = {}
        self._steps: list[Step] = []
        self.initial: list[Any] = []
        self.constants: dict[Value, Value] = {}
        self.uploads: list[_Upload] = []

        sides: dict[Value, set[bool | None]] = {value: set() for value in listing.inputs}
        for operation in listing.operations:
            for value, on_device in self._reads(operation):
                if value in sides:
                    sides[value].add(on_device)
        for value, wanted in sides.items():
            self._define(value, on_device=True in wanted and False not in wanted)
        for operation in listing.operations:
            self._add(operation)

        self.outputs = [self._slot_at_home(value) for value in listing.outputs]
        self.host_inputs = self._positions_on_host(listing.inputs)
        self.host_outputs = self._positions_on_host(listing.outputs)
        self.steps = self._with_releases()

    def _reads(self, operation: Operation) -> Iterator[tuple[Value | None, bool | None]]:
        """Each operand, and whether it is wanted on the device; `None` if either side will do."""
        node = operation.node
        for at, value in enumerate(operation.operands):
            if operation.on_host:
                yield value, None if reads_only_a_shape(node) else False
            else:
                wants_array = at in entry_for(node, self._entries).host_inputs
                yield value, self._fits_device(value) and not wants_array

    def _fits_device(self, value: Value | None) -> bool:
        return self._memory is not None and not (value and value.dtype is DataType.STRING)

    def _add(self, operation: Operation) -> None:
        inputs = tuple(
            None if value is None else self._fetch(value, on_device, operation)
            for value, on_device in self._reads(operation)
        )
        # A kernel that asks its node for a weight should not read the model's file again.
        held = tuple(value and self.constants.get(value, value) for value in operation.node.inputs)
        node = replace(operation.node, inputs=held)
        on_device = not operation.on_host and self._fits_device(node.output())
        outputs = tuple(self._define(value, on_device) if value else None for value in node.outputs)
        dtypes = tuple(
            value.dtype.numpy if value and value.dtype and not on_device else None
            for value in node.outputs
        )
        wired = functools.partial(
            Step, node.op, node, operation.names, inputs=inputs, outputs=outputs, dtypes=dtypes
        )
        if operation.on_host:
            self._steps.append(wired(call=_host_kernel(node)))
            return
        entry = entry_for(node, self._entries)
        self._steps.append(
            wired(
                call=_bound_kernel(entry, operation._replace(node=node), self._state),
                on_device=on_device,
                takes_context="context" in entry.keywords,
                gives_several=entry.outputs != 1,
                views=entry.views,
            )
        )

    def _define(self, value: Value, on_device: bool, contents: Any = None) -> int:
        self._home.setdefault(value, on_device)
        self._slots[value, on_device] = len(self.initial)
        self.initial.append(contents)
        return self._slots[value, on_device]

    def _fetch(self, value: Value, on_device: bool | None, reader: Operation) -> int:
        """The value's slot on that side. A constant is read or uploaded now, and only once."""
        on_device = self._home.get(value, False) if on_device is None else on_device
        if (value, on_device) in self._slots:
            return self._slots[value, on_device]
        if (array := value.constant) is not None:
            if on_device:
                self.uploads.append(
                    _upload_once(_SameMemory(id(self._memory), self._memory), array)
                )
                return self._define(value, on_device, self.uploads[-1].tensor)
            self.constants[value] = Value.of(value.name, np.asarray(array, order="C"))
            return self._define(value, on_device, self.constants[value].constant)
        source, target = self._slot_at_home(value), self._define(value, on_device)
        name, copy = ("upload", _upload) if on_device else ("download", _download)
        call = functools.partial(copy, self._memory)
        self._steps.append(
            Step(name, reader.node, reader.names, call, (source,), (target,), on_device=on_device)
        )
        return target

    def _slot_at_home(self, value: Value) -> int:
        if value not in self._home:
            raise CompileError(f"no step computes {value.name!r}; a fusion may have swallowed it")
        return self._slots[value, self._home[value]]

    def _positions_on_host(self, values: Sequence[Value]) -> tuple[int, ...]:
        return tuple(at for at, value in enumerate(values) if not self._home[value])

    def _with_releases(self) -> tuple[Step, ...]:
        last_use = {slot: step for step in self._steps for slot in (*step.inputs, *step.outputs)}
        releases: dict[Step, list[int]] = {step: [] for step in self._steps}
        kept = set(self.outputs)
        for slot, step in last_use.items():
            if slot is not None and slot not in kept and self.initial[slot] is None:
                releases[step].append(slot)
        return tuple(replace(step, releases=tuple(slots)) for step, slots in releases.items())


def _bound_kernel(entry: Entry, operation: Operation, state: object) -> Callable[..., Any]:
    node, count = operation.node, len(operation.operands)
    prepared = [at for at, value in enumerate(operation.operands) if value and at in entry.prepare]
    takes_them = not entry.parameters or entry.parameters.required <= count <= entry.parameters.most
    if not takes_them or prepared != list(operation.prepared):
        raise CompileError(f"the kernel of {node.op} does not fit this step", node=node.name)
    known = {**node.attributes, "node": node, "state": state}
    keywords = {name: known.get(name, absent) for name, absent in entry.keywords.items()}
    return functools.partial(entry.kernel, **keywords) if keywords else entry.kernel


def _host_kernel(node: Node) -> Callable[..., Any]:
    if node.op == "Shape":
        axes = slice(node.attributes.get("start"), node.attributes.get("end"))
        return lambda x: np.array(x.shape[axes], np.int64)
    if node.op == "Size":
        return lambda x: np.array(math.prod(x.shape), np.int64)
    if not is_shape_arithmetic(node):
        raise CompileError(f"{node.op} cannot be computed on the host", node=node.name)
    return lambda *inputs: np.asarray(compute_shape_arithmetic(node, inputs), order="C")


def _upload(memory: Any, array: Array) -> DeviceTensor:
    tensor: DeviceTensor = memory.allocate(DataType.of(array.dtype), array.shape)
    memory.upload(np.asarray(array, order="C"), tensor)
    return tensor


@frozen(eq=False)
class _Upload:
    """Held only by step lists, whereas a memory may keep its tensors for as long as it lives."""

    tensor: DeviceTensor


@frozen()
class _SameMemory:
    """Compares by identity, since a provider's memory need not be hashable."""

    identity: int
    memory: DeviceMemory | None = field(compare=False)


@once_per_weight
def _upload_once(where: _SameMemory, array: Array) -> _Upload:
    return _Upload(_upload(where.memory, array))


def _download(memory: Any, tensor: DeviceTensor) -> Array:
    array = np.empty(tensor.shape, tensor.dtype.numpy)
    memory.download(tensor, array)
    return array
