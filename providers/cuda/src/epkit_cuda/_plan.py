"""The launches of one trace, made ready so that a run only adds its sizes and its addresses."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from epkit.sdk import Array, Cancelled, DataType, ProfileLevel, RunContext, Span
from epkit_cuda import _log
from epkit_cuda._arguments import Arguments, flattened
from epkit_cuda._device.launching import Graph
from epkit_cuda._device.memory import CudaTensor
from epkit_cuda._device.stopwatch import Stopwatch
from epkit_cuda._device.workspace import Lane, Workspace
from epkit_cuda._scratch import share_scratch
from epkit_cuda._tracing.launches import Launch, Special
from epkit_cuda._tracing.symbols import Tape, is_symbol
from epkit_cuda._tracing.tensors import Tensor
from epkit_cuda._tracing.tracer import Tracer, index_error

_FEWEST_LAUNCHES_IN_A_GRAPH = 2


class _Form(NamedTuple):
    """What outputs on the device are like. `shape` and `nbytes` are slots of the tape.

    Attributes:
        is_cache: A decoder's caches are kept and dropped together, so they share one block.
    """

    dtype: DataType
    shape: tuple[int, ...]
    nbytes: int
    is_cache: bool


class Plan:
    """Each run makes a table of addresses: the fault word, the inputs, the outputs and scratch.

    A run's `numbers` are what `tape` gives for its sizes.
    """

    def __init__(
        self,
        workspace: Workspace,
        tape: Tape,
        tracer: Tracer,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        caches: Container[int],
        use_graphs: bool,
    ) -> None:
        self._workspace = workspace
        self._launches = tracer.launches
        self._index_checks = tracer.index_checks
        self._use_graphs = use_graphs and len(self._launches) >= _FEWEST_LAUNCHES_IN_A_GRAPH
        self._has_run = False
        self._graphs: dict[Lane, Graph] = {}
        functions = workspace.gpu.functions(launch.kernel for launch in self._launches)

        self._output_count = len(outputs)
        self._host_outputs: dict[int, tuple[DataType, Array]] = {}
        self._device_outputs: dict[_Form, list[int]] = {}
        for position, tensor in enumerate(outputs):
            if tensor.entries is not None:
                self._host_outputs[position] = tensor.dtype, tensor.entries
            else:
                shape, nbytes = map(tape.slot, tensor.shape), tape.slot(tensor.buffer.nbytes)
                form = _Form(tensor.dtype, tuple(shape), nbytes, position in caches)
                self._device_outputs.setdefault(form, []).append(position)

        uses = [
            [each for each in flattened(launch.arguments) if isinstance(each, Tensor)]
            for launch in self._launches
        ]
        self._upload([each for used in uses for each in used if each.buffer.contents is not None])
        given = [each.buffer for each in inputs if each.buffer.contents is None]
        self._returned = [at for at in range(len(outputs)) if at not in self._host_outputs]
        returned = [outputs[at].buffer for at in self._returned]
        fixed = [Special.FAULT_ADDRESS, *given, *returned]
        entries: dict[object, int] = {each: entry for entry, each in enumerate(fixed)}
        buffers = ([each.buffer for each in used] for used in uses)
        scratch_sizes, places = share_scratch(
            [
                [each for each in used if each.contents is None and each not in entries]
                for used in buffers
            ]
        )
        entries.update((buffer, len(fixed) + place) for buffer, place in places.items())
        self._scratch = [tape.slot(size) for size in scratch_sizes]
        self._arguments = Arguments(self._launches, functions, entries, tape)

    def run(
        self,
        numbers: Sequence[int],
        inputs: Sequence[CudaTensor],
        buffers: Mapping[int, CudaTensor],
        context: RunContext,
    ) -> list[Any]:
        """`inputs` are those on the device. An output goes into its buffer, if it has that form."""
        workspace, pool = self._workspace, self._workspace.pool
        results: list[Any] = list(map(buffers.get, range(self._output_count)))
        for (dtype, slots, nbytes, is_cache), positions in self._device_outputs.items():
            shape = tuple([numbers[slot] for slot in slots])
            new = _unserved(positions, buffers, dtype, shape) if buffers else positions
            allocate = pool.allocate_together if is_cache else pool.allocate_apart
            places = allocate(numbers[nbytes], len(new))
            for position, address, block in zip(new, *places, strict=True):
                results[position] = CudaTensor(workspace, dtype, shape, address, block)
        for position, (dtype, entries) in self._host_outputs.items():
            results[position] = _evaluated(entries, dtype, numbers)

        if self._launches:
            scratch = pool.allocate_scratch([numbers[at] for at in self._scratch])
            addresses = [each.address for each in inputs]
            addresses += [results[at].address for at in self._returned]
            addresses += scratch.addresses
            self._execute(numbers, addresses, inputs, context)
        return results

    def _execute(
        self,
        numbers: Sequence[int],
        addresses: Sequence[int],
        inputs: Sequence[CudaTensor],
        context: RunContext,
    ) -> None:
        if _log.logs_launches:
            kernels = ", ".join(launch.kernel.name for launch in self._launches)
            _log.logger.debug("run %d launches %s", context.run_id, kernels)
        unsent = [each for each in inputs if each.unsent is not None]
        with self._workspace.lane() as lane:
            lane.fault.value = 0
            for each in unsent:
                each.send(lane)
            table = self._arguments.table(numbers, [lane.fault_address, *addresses])
            self._enqueue(table, numbers, lane, context)
            lane.finish()
            site = lane.fault.value
        for each in unsent:
            each.unsent = None
        if site:
            size, node = self._index_checks[site - 1]
            raise index_error(_number(size, numbers), node)

    def _enqueue(
        self, table: Array, numbers: Sequence[int], lane: Lane, context: RunContext
    ) -> None:
        calls = self._arguments.calls
        if context.profiling >= ProfileLevel.KERNELS:
            with Stopwatch(lane) as stopwatch:
                for _ in calls.launch_singly(table, lane.stream):
                    stopwatch.lap()
                    _check_cancelled(context)
                for launch, lap in zip(self._launches, stopwatch.laps(), strict=True):
                    context.record(_span(launch, lap, numbers))
        elif self._use_graphs and self._has_run:
            graph = self._graphs.pop(lane, None) or Graph(self._workspace.gpu, calls, table)
            graph.launch(table, lane.stream)
            self._graphs[lane] = graph
        else:
            for _ in calls.launch_singly(table, lane.stream):
                _check_cancelled(context)
        self._has_run = True

    def _upload(self, constants: Sequence[Tensor]) -> None:
        new = {
            each.buffer: np.asarray(each.buffer.contents, each.dtype.numpy)
            for each in constants
            if each.buffer.storage is None and each.buffer.nbytes
        }
        if not new:
            return
        blocks = [self._workspace.pool.allocate_lasting(buffer.nbytes) for buffer in new]
        with self._workspace.lane() as lane:
            for source, block in zip(new.values(), blocks, strict=True):
                lane.upload(source.view(np.uint8).data, block.address)
        for buffer, block in zip(new, blocks, strict=True):
            buffer.storage = block


def _unserved(
    positions: Sequence[int],
    buffers: Mapping[int, CudaTensor],
    dtype: DataType,
    shape: tuple[int, ...],
) -> list[int]:
    """The outputs that have no buffer of this type and shape."""
    return [
        position
        for position in positions
        if (buffer := buffers.get(position)) is None
        or buffer.shape != shape
        or buffer.dtype is not dtype
    ]


def _check_cancelled(context: RunContext) -> None:
    if context.cancel_flag[0]:
        raise Cancelled("the run was stopped, because RunOptions.terminate is set")


def _number(size: Any, numbers: Sequence[int]) -> int:
    return numbers[size.slot] if is_symbol(size) else size  # type: ignore[no-any-return]


def _evaluated(entries: Array, dtype: DataType, numbers: Sequence[int]) -> Array:
    if not entries.dtype.hasobject:
        return entries.copy()
    flat = [_number(entry, numbers) for entry in entries.flat]
    return np.array(flat, dtype.numpy).reshape(entries.shape)


def _span(launch: Launch, lap: tuple[int, int], numbers: Sequence[int]) -> Span:
    blocks, *block = (_number(size, numbers) for size in (launch.blocks, *launch.block))
    details = {"blocks": blocks, "threads": math.prod(block)}
    result = (launch.result.dtype, tuple(_number(size, numbers) for size in launch.result.shape))
    return Span(launch.kernel.name, *lap, launch.nodes, outputs=[result], details=details)
