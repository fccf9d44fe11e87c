"""What one session has on the GPU."""

from __future__ import annotations

import contextlib
import ctypes
from collections import deque
from collections.abc import Iterator

from cuda.bindings import driver

from epkit_cuda._device.gpu import Gpu, call, open_gpu
from epkit_cuda._device.pool import Pool
from epkit_cuda._options import Options
from epkit_toolkit import when_collected


class Lane:
    """The stream and the error flag that one run, or one copy, uses exclusively.

    Attributes:
        stream: Where its work goes: a stream of its own, or the user's.
        fault: A word of host memory in which kernels report a bad index. Its address on the device
            is `fault_address`.
    """

    def __init__(self, gpu: Gpu, user_stream: int | None) -> None:
        if user_stream is None:
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.stream = call(driver.cuStreamCreate, int(flags))
            when_collected(self, gpu.release, driver.cuStreamDestroy, self.stream)
        else:
            self.stream = driver.CUstream(user_stream)

        size = ctypes.sizeof(ctypes.c_int32)
        word = int(call(driver.cuMemHostAlloc, size, driver.CU_MEMHOSTALLOC_DEVICEMAP))
        when_collected(self, gpu.release, driver.cuMemFreeHost, word)
        self.fault = ctypes.c_int32.from_address(word)
        self.fault_address = int(call(driver.cuMemHostGetDevicePointer, word, 0))
        self.is_finished = False
        self._sources: list[bytes | memoryview] = []

    def upload(self, source: bytes | memoryview, address: int) -> None:
        """Queue a copy of some bytes, which are kept alive until the next wait."""
        self._sources.append(source)
        call(driver.cuMemcpyHtoDAsync, address, source, len(source), self.stream)

    def wait(self) -> None:
        call(driver.cuStreamSynchronize, self.stream)
        self._sources.clear()

    def finish(self) -> None:
        """Wait, for a borrower that will queue nothing more."""
        self.wait()
        self.is_finished = True


class Workspace:
    def __init__(self, ordinal: int, options: Options, keep_memory: bool) -> None:
        self.gpu = open_gpu(ordinal)
        self.pool = Pool(self.gpu, options.gpu_mem_limit, keep_memory)
        self._user_stream = options.user_compute_stream
        self._idle: deque[Lane] = deque()

    @contextlib.contextmanager
    def lane(self) -> Iterator[Lane]:
        """Borrow a lane, with the context current. On leaving, all its work has been done."""
        with self.gpu:
            try:
                lane = self._idle.pop()
            except IndexError:
                lane = Lane(self.gpu, self._user_stream)
            lane.is_finished = False
            try:
                yield lane
            finally:
                if not lane.is_finished:
                    lane.wait()
                self._idle.append(lane)

    def trim(self) -> None:
        self.pool.trim()

    def close(self) -> None:
        self._idle.clear()
        self.pool.close()
