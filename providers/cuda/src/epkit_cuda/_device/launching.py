"""Queueing a sequence of kernels: one by one, or as a graph that is kept up to date.

A graph is built from nodes. Capturing a stream would be shorter, but it fails if any other thread
waits for the whole device meanwhile, and makes that thread fail too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from epkit.sdk import Array
from epkit_cuda._device.gpu import Gpu, call, failure
from epkit_toolkit import when_collected

GEOMETRY_WORDS = 3
"""The number of blocks, and the two sizes of a block."""

_WORD = 8


class Call(NamedTuple):
    """A kernel, and where the numbers for it are in an array of 8-byte words.

    Attributes:
        start: Its geometry is there, and its arguments follow, up to the next call's start.
        arguments: The first word of each.
    """

    function: Any
    shared_bytes: int
    start: int
    arguments: Sequence[int]


class Calls:
    """A sequence of calls. What changes from one run to the next is all in the words."""

    def __init__(self, calls: Sequence[Call], word_count: int) -> None:
        self.each = calls
        starts = np.array([call.start for call in calls], np.intp)
        self.geometry = starts[:, None] + np.arange(GEOMETRY_WORDS)
        self.is_geometry = np.isin(np.arange(word_count), self.geometry)
        self.owners = np.searchsorted(starts, np.arange(word_count), side="right") - 1
        self._offsets = _WORD * np.array([at for call in calls for at in call.arguments], np.int64)
        self._lists = _WORD * np.cumsum([0, *(len(call.arguments) for call in calls)])[:-1]

    def point_into(self, words: Array) -> tuple[Array, list[int]]:
        """A pointer to each argument, and the address at which those of each call begin."""
        pointers = self._offsets + words.ctypes.data
        return pointers, (self._lists + pointers.ctypes.data).tolist()

    def launch_singly(self, words: Array, stream: Any) -> Iterator[None]:
        """Queues one kernel for each step of the iteration."""
        _pointers, lists = self.point_into(words)
        for each, (blocks, x, y), arguments in zip(
            self.each, words[self.geometry].tolist(), lists, strict=True
        ):
            (status,) = driver.cuLaunchKernel(
                each.function, blocks, 1, 1, x, y, 1, each.shared_bytes, stream, arguments, 0
            )
            if status:
                raise failure("cuLaunchKernel", status)
            yield


class Graph:
    """The calls as a chain of nodes. One thread uses it at a time, and none after an error."""

    def __init__(self, gpu: Gpu, calls: Calls, words: Array) -> None:
        self._calls = calls
        self._words = words.copy()
        self._pointers, lists = calls.point_into(self._words)
        # The driver knows a node by its handle in this graph, so the graph has to stay.
        graph = call(driver.cuGraphCreate, 0)
        when_collected(self, gpu.release, driver.cuGraphDestroy, graph)
        self._nodes: list[tuple[Any, Any]] = []
        previous: list[Any] = []
        for each, geometry, arguments in zip(calls.each, words[calls.geometry], lists, strict=True):
            parameters = driver.CUDA_KERNEL_NODE_PARAMS()
            parameters.func, parameters.kernelParams = each.function, arguments
            parameters.sharedMemBytes = each.shared_bytes
            parameters.gridDimY = parameters.gridDimZ = parameters.blockDimZ = 1
            parameters.gridDimX, parameters.blockDimX, parameters.blockDimY = geometry.tolist()
            node = call(driver.cuGraphAddKernelNode, graph, previous, len(previous), parameters)
            self._nodes.append((node, parameters))
            previous = [node]
        self._handle = call(driver.cuGraphInstantiate, graph, 0)
        when_collected(self, gpu.release, driver.cuGraphExecDestroy, self._handle)

    def launch(self, words: Array, stream: Any) -> None:
        """The driver is told only of the nodes whose words differ from the last launch's."""
        (changed,) = (words != self._words).nonzero()
        if len(changed):
            self._words[changed] = words[changed]
            self._update(changed)
        call(driver.cuGraphLaunch, self._handle, stream)

    def _update(self, changed: Array) -> None:
        calls, handle, nodes = self._calls, self._handle, self._nodes
        owners = calls.owners[changed]
        resized = owners[calls.is_geometry[changed]]
        geometry = self._words[calls.geometry[resized]].tolist()
        for index, sizes in zip(resized.tolist(), geometry, strict=True):
            _, parameters = nodes[index]
            parameters.gridDimX, parameters.blockDimX, parameters.blockDimY = sizes
        update = driver.cuGraphExecKernelNodeSetParams
        for index in set(owners.tolist()):
            node, parameters = nodes[index]
            (status,) = update(handle, node, parameters)
            if status:
                raise failure(update.__name__, status)
