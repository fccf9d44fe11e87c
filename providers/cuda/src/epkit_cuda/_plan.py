"""The launches of a partition for one set of shapes, packed so that a run only adds addresses."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from epkit.sdk import Cancelled, InvalidInput, ProfileLevel, RunContext, Span
from epkit_cuda import _log
from epkit_cuda._device.dlpack import Region
from epkit_cuda._device.gpu import call, failure
from epkit_cuda._device.graphs import Replays
from epkit_cuda._device.memory import CudaTensor
from epkit_cuda._device.stopwatch import Stopwatch
from epkit_cuda._device.workspace import Lane, Workspace
from epkit_cuda._scratch import share_scratch
from epkit_cuda._tracing.launches import Argument, Launch, Special
from epkit_cuda._tracing.tensors import Buffer, Tensor
from epkit_cuda._tracing.tracer import Tracer

_WORD = 8
_FEWEST_LAUNCHES_IN_A_GRAPH = 2


class Plan:
    """Each run makes a table of addresses: the fault word, the inputs, and the blocks it allocates.

    All kernel arguments lie in one array of 8-byte words. For a word that points into one of those
    buffers, the run adds the buffer's address from the table.
    """

    def __init__(
        self,
        workspace: Workspace,
        tracer: Tracer,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        use_graphs: bool,
    ) -> None:
        self._workspace = workspace
        self._launches = tracer.launches
        self._index_checks = tracer.index_checks
        self._outputs = outputs
        self._functions = workspace.gpu.functions(launch.kernel for launch in self._launches)
        worthwhile = use_graphs and len(self._launches) >= _FEWEST_LAUNCHES_IN_A_GRAPH
        self._replays = Replays(workspace.gpu) if worthwhile else None

        arguments = [[list(_flat(each)) for each in launch.arguments] for launch in self._launches]
        uses = [
            [word.buffer for words in launch for word in words if isinstance(word, Tensor)]
            for launch in arguments
        ]
        self._upload({buffer for used in uses for buffer in used if buffer.contents is not None})

        returned = [tensor.buffer for tensor in outputs if tensor.buffer.contents is None]
        fixed = [Special.FAULT_ADDRESS, *(tensor.buffer for tensor in inputs), *returned]
        self._entries: dict[object, int] = {each: entry for entry, each in enumerate(fixed)}
        scratch_sizes, places = share_scratch(
            [
                [each for each in used if each.contents is None and each not in self._entries]
                for used in uses
            ]
        )
        self._entries.update((buffer, len(fixed) + place) for buffer, place in places.items())
        self._block_sizes = [*(buffer.nbytes for buffer in returned), *scratch_sizes]
        self._pack(arguments)

    def run(self, input_addresses: Sequence[int], context: RunContext) -> list[Any]:
        blocks = [self._workspace.pool.allocate(size) for size in self._block_sizes]
        if self._launches:
            with self._workspace.lane() as lane:
                table = (lane.fault_address, *input_addresses, *(each.address for each in blocks))
                self._execute(table, lane, context)
        returned, results = iter(blocks), []
        for tensor in self._outputs:
            result: Any = tensor.known
            if result is None:
                block = next(returned)
                region = Region(block.address, tensor.dtype, tensor.shape, block)
                results.append(CudaTensor(region, self._workspace.gpu.ordinal))
            else:
                results.append(result.copy())
        return results

    def _execute(self, table: tuple[int, ...], lane: Lane, context: RunContext) -> None:
        lane.fault.value = 0
        if _log.logs_launches:
            kernels = ", ".join(launch.kernel.name for launch in self._launches)
            _log.logger.debug("run %d launches %s", context.run_id, kernels)
        if context.profiling >= ProfileLevel.KERNELS:
            with Stopwatch(lane) as stopwatch:
                self._enqueue(table, lane.stream, context, stopwatch)
                context.record(*map(_span, self._launches, stopwatch.laps()))
        elif self._replays:
            self._replays.launch(table, lane, lambda stream: self._enqueue(table, stream, context))
        else:
            self._enqueue(table, lane.stream, context)
        if self._index_checks:
            lane.wait()
            if site := lane.fault.value:
                node, complaint = self._index_checks[site - 1]
                raise InvalidInput(complaint, node=node)

    def _enqueue(
        self,
        table: tuple[int, ...],
        stream: Any,
        context: RunContext,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        words = self._words.copy()
        words[self._patched] += np.array(table, np.uint64).view(np.int64)[self._patches]
        pointers = self._argument_offsets + words.ctypes.data
        first_pointer = pointers.ctypes.data
        for geometry, offset in self._calls:
            if context.cancel_flag[0]:
                raise Cancelled("the run was stopped, because RunOptions.terminate is set")
            (status,) = driver.cuLaunchKernel(*geometry, stream, first_pointer + offset, 0)
            if status:
                raise failure("cuLaunchKernel", status)
            if stopwatch:
                stopwatch.lap()

    def _upload(self, constants: set[Buffer]) -> None:
        new = [buffer for buffer in constants if buffer.storage is None and buffer.nbytes]
        if not new:
            return
        blocks = [self._workspace.pool.allocate(buffer.nbytes, lasting=True) for buffer in new]
        with self._workspace.lane() as lane:
            for buffer, block in zip(new, blocks, strict=True):
                assert buffer.contents is not None
                source = buffer.contents.ctypes.data
                call(driver.cuMemcpyHtoDAsync, block.address, source, buffer.nbytes, lane.stream)
        for buffer, block in zip(new, blocks, strict=True):
            buffer.storage = block

    def _pack(self, arguments: Sequence[Sequence[Sequence[Argument]]]) -> None:
        words: list[int] = []
        offsets: list[int] = []
        patches: dict[int, int] = {}
        self._calls = []
        for launch, function, own in zip(self._launches, self._functions, arguments, strict=True):
            grid, block = (launch.blocks, 1, 1), (*launch.block, 1)
            geometry = (function, *grid, *block, launch.kernel.shared_bytes)
            self._calls.append((geometry, len(offsets) * _WORD))
            for members in own:
                offsets.append(len(words) * _WORD)
                for member in members:
                    place = member.buffer if isinstance(member, Tensor) else member
                    if isinstance(place, Buffer | Special) and place in self._entries:
                        patches[len(words)] = self._entries[place]
                    words.append(_word(member))
        self._words = np.array(words, np.int64)
        self._argument_offsets = np.array(offsets, np.int64)
        self._patched = np.array(list(patches), np.intp)
        self._patches = np.array(list(patches.values()), np.intp)


def _flat(argument: Argument) -> Iterator[Argument]:
    if isinstance(argument, tuple | list):
        for member in argument:
            yield from _flat(member)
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
    return 0


def _span(launch: Launch, lap: tuple[int, int]) -> Span:
    details = {"blocks": launch.blocks, "threads": math.prod(launch.block)}
    result = (launch.result.dtype, launch.result.shape)
    return Span(launch.kernel.name, *lap, launch.nodes, outputs=[result], details=details)
