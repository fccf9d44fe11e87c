"""`SessionOptions.check_providers`: the rules of the contract, applied to every call.

Only a checked session imports this module. The conformance kit's sessions are checked.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from epkit._plugins.provider import Provider
from epkit._runtime.memory import OnDevice
from epkit._runtime.results import fits
from epkit.errors import InvalidModel, ProviderError
from epkit.sdk import (
    Array,
    DataType,
    DeviceTensor,
    Executable,
    Partition,
    RunContext,
    Shape,
    TensorType,
    Value,
)
from epkit_graph.infer.refine import refine
from epkit_graph.load.building import Functions
from epkit_graph.ops.facts import MAX_ENTRIES
from epkit_graph.support.concurrency import Lock

_REMEMBERED_CALLS = 4
_REMEMBERED_SHAPES = 16
_TENSORS = (np.ndarray, DeviceTensor)

_Tensor: TypeAlias = Array | DeviceTensor
_Known: TypeAlias = tuple[TensorType, tuple[int, ...] | None] | None
"""What inference is told about an input: its type, and its elements if they may be sizes."""


class _Snapshot:
    """A tensor, its name in messages, and what it held when it was last looked at."""

    def __init__(self, provider: Provider, title: str, tensor: _Tensor) -> None:
        self.title = title
        self.tensor = tensor
        self._device = OnDevice(provider, tensor) if isinstance(tensor, DeviceTensor) else None
        self.contents = self._read()

    def has_changed(self) -> bool:
        return _comparable(self._read()) != _comparable(self.contents)

    def duplicate(self) -> _Tensor:
        if self._device is None:
            return self.contents.copy()
        return OnDevice.upload(self._device.provider, self.contents).tensor

    def flip(self) -> None:
        """Change every byte of a tensor on the device. A second call undoes the first."""
        assert self._device is not None
        self.contents.reshape(-1).view(np.uint8)[:] ^= 1  # Booleans stay valid.
        self._device.assign(self.contents)

    def _read(self) -> Array:
        if self._device is None:
            return np.array(self.tensor, order="C")
        return self._device.download()


class CheckedExecutable:
    """Stands in for an executable, and raises `ProviderError` when a call of it breaks a rule.

    It keeps the executable's outputs and hands on copies. So nobody else has a right to touch
    them, and any later change to them is the provider's doing.
    """

    def __init__(
        self, functions: Functions, provider: Provider, partition: Partition, executable: Executable
    ) -> None:
        self._executable = executable
        self._functions = functions
        self._provider = provider
        self._partition = partition
        self._earlier: deque[list[_Snapshot]] = deque(maxlen=_REMEMBERED_CALLS)
        self._lock = Lock()
        self._shapes_for = functools.lru_cache(_REMEMBERED_SHAPES)(self._infer_shapes)

    def __getattr__(self, member: str) -> Any:
        return getattr(self._executable, member)

    def __call__(self, inputs: Sequence[Any], context: RunContext, /) -> Sequence[Any]:
        partition, buffers = self._partition, context.output_buffers
        known = tuple(map(_what_is_known, inputs))
        given = self._snapshots("the input {!r}", zip(partition.inputs, inputs, strict=True))
        given = [each for each in given if not _is_among(each.tensor, buffers.values())]

        outputs = self._executable(inputs, context)
        if not isinstance(outputs, list | tuple) or len(outputs) != len(partition.outputs):
            return outputs  # Every session reports that.

        self._check_shapes(outputs, known)
        if changed := _first_changed(given):
            self._breach(f"changed {changed.title}", "inputs must be left unchanged")
        bound = ((partition.outputs[position], buffer) for position, buffer in buffers.items())
        given += self._snapshots("the buffer that is bound to {!r}", bound)
        new = [at for at, output in enumerate(outputs) if output is not buffers.get(at)]
        made = self._snapshots(
            "the output {!r}", ((partition.outputs[at], outputs[at]) for at in new)
        )
        copies = {id(each.tensor): each.duplicate() for each in made}
        with self._lock:
            self._check_ownership(made, given)
        return [_replaced(output, copies) for output in outputs]

    def close(self) -> None:
        self._earlier.clear()  # Tensors on a device must go before the provider's state.
        self._shapes_for.cache_clear()
        getattr(self._executable, "close", lambda: None)()

    def _check_shapes(self, outputs: Sequence[Any], known: tuple[_Known, ...]) -> None:
        values = self._partition.outputs
        if all(_is_static(value.shape) for value in values):
            return  # Every session checks those.
        for value, output, due in zip(values, outputs, self._shapes_for(known), strict=False):
            if due is not None and isinstance(output, _TENSORS) and not fits(output.shape, due):
                self._breach(
                    f"gave the output {value.name!r} the shape {list(output.shape)}",
                    f"for the inputs of this run it must be {list(due)}",
                )

    def _infer_shapes(self, known: tuple[_Known, ...]) -> list[Shape | None]:
        types, constants = {}, {}
        for value, each in zip(self._partition.inputs, known, strict=True):
            if each is not None:
                types[value], elements = each
                if elements is not None:
                    array = np.array(elements, types[value].dtype.numpy)
                    constants[value] = Value.of(value.name, array.reshape(each[0].shape))
        try:
            graph = refine(
                self._partition,
                input_types=types,
                constants=constants,
                infer=self._provider.infer,
                functions=self._functions,
            )
        except InvalidModel:  # The provider is more lenient than the specification.
            return []
        return [value.shape for value in graph.outputs]

    def _check_ownership(self, made: list[_Snapshot], given: list[_Snapshot]) -> None:
        earlier = list(itertools.chain(*self._earlier))
        self._earlier.append(made)
        rule = "outputs belong to the caller"
        for position, output in enumerate(made):
            others = itertools.chain(given, made[position + 1 :], earlier)
            if other := next((each for each in others if _overlap(output, each)), None):
                self._breach(_sharing(output, other, earlier), rule)
            if constant := self._constant_behind(output.tensor):
                self._breach(f"gave the constant {constant.name!r} as {output.title}", rule)
        if changed := _first_changed(earlier):
            self._breach(f"overwrote {changed.title} of an earlier run", rule)

        # A device's tensors need not tell their addresses. Writing to them shows what they share.
        on_device = [each for each in made if isinstance(each.tensor, DeviceTensor)]
        if on_device and _disturbed_by(on_device, [*given, *earlier, *made]):
            for output in on_device:
                if other := _disturbed_by([output], [*given, *earlier, *made]):
                    self._breach(_sharing(output, other, earlier), rule)

    def _constant_behind(self, output: _Tensor) -> Value | None:
        """Constants are read-only, and so are their views, which spares reading the weights."""
        if not isinstance(output, np.ndarray) or output.flags.writeable:
            return None
        values = (value for node in self._partition.nodes for value in node.reads())
        constants = (value for value in values if value.is_constant)
        return next((each for each in constants if np.shares_memory(output, each.constant)), None)

    def _snapshots(self, title: str, pairs: Iterable[tuple[Value, object]]) -> list[_Snapshot]:
        return [
            _Snapshot(self._provider, title.format(value.name), tensor)
            for value, given in pairs
            for tensor in _tensors_in(given)
            if isinstance(tensor, np.ndarray) or self._provider.memory is not None
        ]

    def _breach(self, deed: str, rule: str) -> NoReturn:
        cause = f"the executable of {self._partition.name} {deed}; {rule}"
        raise ProviderError(cause, provider=self._provider.name)


def _disturbed_by(outputs: Sequence[_Snapshot], others: Sequence[_Snapshot]) -> _Snapshot | None:
    """Write to each of `outputs`, and give a tensor that changes with them. All is put back."""
    flipped = []
    try:
        for output in outputs:
            if output.has_changed():
                return output
            output.flip()
            flipped.append(output)
        return _first_changed(each for each in others if each not in outputs)
    finally:
        for output in reversed(flipped):
            output.flip()


def _sharing(output: _Snapshot, other: _Snapshot, earlier: Sequence[_Snapshot]) -> str:
    when = " of an earlier run" if other in earlier else ""
    return f"gave {output.title} memory that it shares with {other.title}{when}"


def _first_changed(snapshots: Iterable[_Snapshot]) -> _Snapshot | None:
    return next((each for each in snapshots if each.has_changed()), None)


def _overlap(first: _Snapshot, second: _Snapshot) -> bool:
    if isinstance(first.tensor, np.ndarray) and isinstance(second.tensor, np.ndarray):
        return np.may_share_memory(first.tensor, second.tensor)
    return first.tensor is second.tensor


def _tensors_in(value: object) -> Iterator[_Tensor]:
    """The tensors that have elements."""
    if isinstance(value, _TENSORS) and 0 not in value.shape:
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _replaced(value: Any, copies: dict[int, _Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [_replaced(item, copies) for item in value]
    return copies.get(id(value), value)


def _is_among(tensor: _Tensor, buffers: Iterable[object]) -> bool:
    return any(tensor is buffer for buffer in buffers)


def _comparable(array: Array) -> object:
    return array.shape, array.tolist() if array.dtype.hasobject else array.tobytes()


def _is_static(shape: Shape | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


def _what_is_known(value: object) -> _Known:
    if isinstance(value, DeviceTensor):
        return TensorType(value.dtype, tuple(value.shape)), None
    if not isinstance(value, np.ndarray):
        return None
    may_be_sizes = value.dtype == np.int64 and value.ndim <= 1 and value.size <= MAX_ENTRIES
    elements = tuple(value.ravel().tolist()) if may_be_sizes else None
    return TensorType(DataType.of(value.dtype), value.shape), elements
