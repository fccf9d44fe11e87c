"""Queueing a sequence of kernels: one by one, or as a graph that is kept up to date.

A graph is built from nodes. Capturing a stream would be shorter, but it fails if any other thread
waits for the whole device meanwhile, and makes that thread fail too.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from epkit.sdk import Array
from epkit_cuda._device.gpu import Gpu, call, failure
from epkit_toolkit import when_collected

_WORD = 8
_GEOMETRY_WORDS = 3  # The number of blocks, and the two sizes of a block.
_REMEMBERED_CHANGES = 16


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


class Change(NamedTuple):
    """What some entries of the table reach: words, with their terms, and calls."""

    words: Array
    terms: Array
    calls: list[int]
    resized: list[int]


class Calls:
    """A sequence of calls. A word is its `fixed` part, plus two entries of the run's table.

    Args:
        terms: For each word, the positions of those two. The table's first entry is zero.
    """

    def __init__(self, calls: Sequence[Call], fixed: Array, terms: Array) -> None:
        self.each = calls
        self.fixed = fixed
        self._terms = terms
        self._starts = np.array([call.start for call in calls], np.intp)
        self._offsets = _WORD * np.array([at for call in calls for at in call.arguments], np.int64)
        self._lists = _WORD * np.cumsum([0, *(len(call.arguments) for call in calls)])[:-1]

    def words(self, table: Array) -> Array:
        words: Array = self.fixed + table[self._terms].sum(axis=0)
        return words

    def change(self, entries: Array) -> Change:
        """`entries` is true for those of the table that have changed."""
        (words,) = (entries[self._terms[0]] | entries[self._terms[1]]).nonzero()
        calls = np.searchsorted(self._starts, words, side="right") - 1
        resized = calls[words - self._starts[calls] < _GEOMETRY_WORDS]
        return Change(
            words, self._terms[:, words], *(np.unique(x).tolist() for x in (calls, resized))
        )

    def point_into(self, words: Array) -> tuple[Array, list[int]]:
        """A pointer to each argument, and the address at which those of each call begin."""
        pointers = self._offsets + words.ctypes.data
        return pointers, (self._lists + pointers.ctypes.data).tolist()

    def launch_singly(self, table: Array, stream: Any) -> Iterator[None]:
        """Queues one kernel for each step of the iteration."""
        words = self.words(table)
        _pointers, lists = self.point_into(words)
        for each, arguments in zip(self.each, lists, strict=True):
            blocks, x, y = _geometry(each, words)
            (status,) = driver.cuLaunchKernel(
                each.function, blocks, 1, 1, x, y, 1, each.shared_bytes, stream, arguments, 0
            )
            if status:
                raise failure("cuLaunchKernel", status)
            yield


class Graph:
    """The calls as a chain of nodes. One thread uses it at a time, and none after an error."""

    def __init__(self, gpu: Gpu, calls: Calls, table: Array) -> None:
        self._calls = calls
        self._table = table
        self._words = calls.words(table)
        self._pointers, lists = calls.point_into(self._words)
        # From one token to the next, it is mostly the same entries that change.
        self._change_of = functools.lru_cache(_REMEMBERED_CHANGES)(
            lambda entries: calls.change(np.frombuffer(entries, bool))
        )
        # The driver knows a node by its handle in this graph, so the graph has to stay.
        graph = call(driver.cuGraphCreate, 0)
        when_collected(self, gpu.release, driver.cuGraphDestroy, graph)
        self._nodes: list[tuple[Any, Any]] = []
        previous: list[Any] = []
        for each, arguments in zip(calls.each, lists, strict=True):
            parameters = driver.CUDA_KERNEL_NODE_PARAMS()
            parameters.func, parameters.kernelParams = each.function, arguments
            parameters.sharedMemBytes = each.shared_bytes
            parameters.gridDimY = parameters.gridDimZ = parameters.blockDimZ = 1
            self._set_geometry(parameters, each)
            node = call(driver.cuGraphAddKernelNode, graph, previous, len(previous), parameters)
            self._nodes.append((node, parameters))
            previous = [node]
        self._handle = call(driver.cuGraphInstantiate, graph, 0)
        when_collected(self, gpu.release, driver.cuGraphExecDestroy, self._handle)

    def launch(self, table: Array, stream: Any) -> None:
        """The driver is told only of the nodes whose entries differ from the last launch's."""
        words, (first, second), changed, resized = self._change_of((table != self._table).tobytes())
        self._table = table
        self._words[words] = self._calls.fixed[words] + table[first] + table[second]
        for index in resized:
            self._set_geometry(self._nodes[index][1], self._calls.each[index])
        update, handle, nodes = driver.cuGraphExecKernelNodeSetParams, self._handle, self._nodes
        for index in changed:
            node, parameters = nodes[index]
            (status,) = update(handle, node, parameters)
            if status:
                raise failure(update.__name__, status)
        call(driver.cuGraphLaunch, handle, stream)

    def _set_geometry(self, parameters: Any, of: Call) -> None:
        parameters.gridDimX, parameters.blockDimX, parameters.blockDimY = _geometry(of, self._words)


def _geometry(of: Call, words: Array) -> list[int]:
    geometry: list[int] = words[of.start : of.start + _GEOMETRY_WORDS].tolist()
    return geometry
