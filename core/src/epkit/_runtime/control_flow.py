"""If, Loop and Scan, for when no provider takes them whole."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from epkit._planning.plan import Control, Plan, Slot
from epkit.errors import InvalidInput, InvalidModel, OutOfMemory
from epkit.sdk import Array, TensorType

_FIRST_SCAN_WITHOUT_BATCHES = 9


class Runner(Protocol):
    def execute(self, plan: Plan, inputs: Sequence[Any]) -> list[Any]: ...
    def to_host(self, value: Any, name: str) -> Any: ...
    def check_cancelled(self) -> None: ...


class _Body:
    """A body with its captures bound."""

    def __init__(self, run: Runner, control: Control, name: str, reads: list[Any]) -> None:
        body = control.bodies[name]
        self.run = run
        self.node = control.name
        self.inputs = body.plan.slots[: body.plan.input_count - len(body.captures)]
        self.outputs = [body.plan.slots[slot] for slot in body.plan.outputs]
        self._plan = body.plan
        self._captures = [reads[position] for position in body.captures]

    def __call__(self, *inputs: Any) -> list[Any]:
        self.run.check_cancelled()  # A body without steps would never check.
        return self.run.execute(self._plan, [*inputs, *self._captures])

    def collect(self, columns: list[list[Array]], results: list[Any]) -> None:
        """Add the last of one iteration's results to their columns."""
        first = len(results) - len(columns)
        for column, result, slot in zip(
            columns, results[first:], self.outputs[first:], strict=True
        ):
            column.append(self.run.to_host(result, slot.name))

    def stack(self, columns: list[list[Array]]) -> list[Array]:
        """Each column as one tensor, with the iterations along its first axis."""
        slots = self.outputs[len(self.outputs) - len(columns) :]
        return [self._stack(column, slot) for column, slot in zip(columns, slots, strict=True)]

    def _stack(self, column: list[Array], slot: Slot) -> Array:
        is_tensor = all(isinstance(each, np.ndarray) for each in column)
        if not (is_tensor if column else isinstance(slot.type, TensorType)):
            cause = f"the scan output {slot.name!r} must be a tensor of a known type"
            raise InvalidModel(cause, node=self.node)
        if not column:
            assert isinstance(slot.type, TensorType)
            shape = [dim if isinstance(dim, int) else 0 for dim in slot.type.shape or ()]
            return np.empty((0, *shape), slot.type.dtype.numpy)
        return _stacked(column, f"the scan output {slot.name!r}", self.node)


def drive(run: Runner, control: Control, reads: list[Any]) -> list[Any]:
    """The node's outputs, given its inputs and then its captures."""
    inputs = reads[: control.input_count]
    if control.op == "If":
        taken = "then_branch" if _scalar(run, control, inputs[0], "condition") else "else_branch"
        return _Body(run, control, taken, reads)()
    body = _Body(run, control, "body", reads)
    try:
        if control.op == "Loop":
            return _loop(control, body, inputs)
        tensors = [run.to_host(value, control.name) for value in inputs]
        scan = _scan if control.version >= _FIRST_SCAN_WITHOUT_BATCHES else _batched_scan
        return scan(control, body, tensors)
    except OutOfMemory:
        raise
    except MemoryError:
        raise OutOfMemory("the scan outputs do not fit in memory", node=control.name) from None


def _scalar(run: Runner, control: Control, value: Any, what: str) -> Any:
    array = run.to_host(value, f"{control.name}: {what}")
    if not isinstance(array, np.ndarray) or array.size != 1:
        found = f"has shape {array.shape}" if isinstance(array, np.ndarray) else "is no tensor"
        raise InvalidInput(f"the {what} must be one element, and {found}", node=control.name)
    return array.item()


def _stacked(arrays: list[Array], what: str, node: str) -> Array:
    shapes = list(dict.fromkeys(array.shape for array in arrays))
    if len(shapes) > 1:
        raise InvalidInput(f"{what} changes shape, from {shapes[0]} to {shapes[1]}", node=node)
    return np.stack(arrays)


def _loop(control: Control, body: _Body, inputs: list[Any]) -> list[Any]:
    run = body.run
    limit, condition = (*inputs, None, None)[:2]
    carried = inputs[2:]
    trips = (
        itertools.count() if limit is None else range(_scalar(run, control, limit, "trip count"))
    )
    going = condition is None or _scalar(run, control, condition, "condition")
    counter_shape, flag_shape = (_one_element(slot) for slot in body.inputs[:2])
    flag = np.full(flag_shape, True)
    flag.flags.writeable = False  # So the user gets a copy, if the body gives it as an output.

    columns: list[list[Array]] = [[] for _ in body.outputs[1 + len(carried) :]]
    for trip in trips:
        if not going:
            break
        results = body(np.full(counter_shape, trip, np.int64), flag, *carried)
        going = _scalar(run, control, results[0], "body's condition")
        carried = results[1 : 1 + len(carried)]
        body.collect(columns, results)
    return [*carried, *body.stack(columns)]


def _one_element(slot: Slot) -> tuple[int, ...]:
    return (1,) * len(slot.type.shape or ()) if isinstance(slot.type, TensorType) else ()


def _scan(control: Control, body: _Body, inputs: list[Array]) -> list[Any]:
    states, scanned = _split(control, inputs)
    scanned = [
        np.moveaxis(array, _axis(control, axis, array.ndim), 0)[:: -1 if backwards else 1]
        for array, axis, backwards in zip(
            scanned,
            _per_tensor(control, "scan_input_axes", len(scanned)),
            _per_tensor(control, "scan_input_directions", len(scanned)),
            strict=True,
        )
    ]
    states, stacks = _sweep(body, states, scanned)
    return states + [
        np.ascontiguousarray(
            np.moveaxis(stack[:: -1 if backwards else 1], 0, _axis(control, axis, stack.ndim))
        )
        for stack, axis, backwards in zip(
            stacks,
            _per_tensor(control, "scan_output_axes", len(stacks)),
            _per_tensor(control, "scan_output_directions", len(stacks)),
            strict=True,
        )
    ]


def _batched_scan(control: Control, body: _Body, inputs: list[Any]) -> list[Any]:
    """Scan-8: axis 0 is the batch, axis 1 the sequence, and each row may have its own length."""
    lengths = inputs[0]
    states, scanned = _split(control, inputs[1:])
    extents = {array.shape[:2] for array in scanned}
    extent = next(iter(extents))
    if len(extents) > 1 or len(extent) < 2 or any(each.shape[:1] != extent[:1] for each in states):
        shapes = [array.shape for array in inputs[1:]]
        raise InvalidInput(f"batch sizes or lengths disagree in {shapes}", node=control.name)
    batch, longest = extent
    if lengths is None:
        lengths = np.broadcast_to(longest, batch)
    if lengths.shape != (batch,) or ((lengths < 0) | (lengths > longest)).any():
        cause = f"sequence_lens must be {batch} lengths of at most {longest}, not {lengths}"
        raise InvalidInput(cause, node=control.name)

    steps = [-1 if back else 1 for back in _per_tensor(control, "directions", len(scanned))]
    rows = [
        _sweep(
            body,
            [state[row, ...].copy() for state in states],
            [array[row, :length][::step] for array, step in zip(scanned, steps, strict=True)],
        )
        for row, length in enumerate(lengths)
    ]
    outputs = [
        _stacked([row[0][index] for row in rows], "a state", control.name) if rows else state
        for index, state in enumerate(states)
    ]
    for index, empty in enumerate(body.stack([[] for _ in body.outputs[len(states) :]])):
        parts = {row: stacks[index] for row, (_, stacks) in enumerate(rows) if len(stacks[index])}
        element_shapes = {part.shape[1:] for part in parts.values()} or {empty.shape[1:]}
        if len(element_shapes) > 1:
            raise InvalidInput("a scan output changes shape within the batch", node=control.name)
        padding = "" if empty.dtype.hasobject else 0
        outputs.append(np.full((batch, longest, *element_shapes.pop()), padding, empty.dtype))
        for row, part in parts.items():
            outputs[-1][row, : len(part)] = part
    return outputs


def _sweep(body: _Body, states: list[Any], scanned: list[Array]) -> tuple[list[Array], list[Array]]:
    """Iterate along the first axis. Gives the final states and the stacked scan outputs."""
    lengths = [len(array) for array in scanned]
    if len(set(lengths)) > 1:
        raise InvalidInput(f"the scan inputs differ in length: {lengths}", node=body.node)
    columns: list[list[Array]] = [[] for _ in body.outputs[len(states) :]]
    for index in range(lengths[0]):
        results = body(*states, *(array[index, ...].copy() for array in scanned))
        states = results[: len(states)]
        body.collect(columns, results)
    final = zip(states, body.outputs, strict=False)
    return [body.run.to_host(state, slot.name) for state, slot in final], body.stack(columns)


def _split(control: Control, inputs: list[Array]) -> tuple[list[Array], list[Array]]:
    count = control.attributes["num_scan_inputs"]
    if not 1 <= count <= len(inputs):
        raise InvalidModel(f"num_scan_inputs cannot be {count}", node=control.name)
    return inputs[:-count], inputs[-count:]


def _per_tensor(control: Control, attribute: str, count: int) -> Sequence[int]:
    values: Sequence[int] = control.attributes.get(attribute) or (0,) * count
    if len(values) != count:
        cause = f"{attribute} must have {count} entries, not {len(values)}"
        raise InvalidModel(cause, node=control.name)
    return values


def _axis(control: Control, axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidInput(f"axis {axis} is out of range for rank {rank}", node=control.name)
    return axis
