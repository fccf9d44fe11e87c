"""A session's device memory. Allocating from the driver is slow, so blocks are kept and reused.

Every call into the provider waits for its own work before it releases a block. So no stream is
still using a free block, and any stream may take it.
"""

from __future__ import annotations

import heapq
import threading
from collections import defaultdict, deque

from cuda.bindings import driver

from epkit_cuda._device.gpu import DeviceFull, Gpu, call
from epkit_cuda._log import logger

_SMALLEST_BLOCK = 512


class Block:
    """Device memory that returns to the pool when its last reference is dropped."""

    __slots__ = ("_pool", "address", "reusable", "size")

    def __init__(self, pool: Pool, address: int, size: int, reusable: bool) -> None:
        self._pool = pool
        self.address = address
        self.size = size
        self.reusable = reusable

    def __del__(self) -> None:
        self._pool.take_back(self)


class Pool:
    """If `keeps` is false, each block is a driver allocation of its exact size, not reused."""

    def __init__(self, gpu: Gpu, limit: int | None, keeps: bool) -> None:
        self._gpu = gpu
        self._limit = limit
        self._keeps = keeps
        self._held = 0
        self._lock = threading.Lock()
        # Heaps of addresses, by size. The lowest goes first, so that equal runs get equal blocks.
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        # A finaliser may run while the lock is held, so it only appends its block to this queue.
        self._returned: deque[tuple[int, int | None]] = deque()

    def allocate(self, size: int, *, lasting: bool = False) -> Block:
        """A `lasting` block, such as a weight's, is neither rounded up nor kept for reuse."""
        if size == 0:
            return Block(self, 0, 0, reusable=False)
        reusable = self._keeps and not lasting
        wanted = _size_class(size) if reusable else size
        with self._lock:
            self._settle()
            if reusable and (free := self._free.get(wanted)):
                return Block(self, heapq.heappop(free), wanted, reusable)
            try:
                return Block(self, self._from_driver(wanted), wanted, reusable)
            except DeviceFull as full:
                logger.info("%s; giving back the pool's free blocks, and trying again", full.cause)
                self._trim()
                return Block(self, self._from_driver(size), size, reusable=False)

    def take_back(self, block: Block) -> None:
        if block.reusable and self._keeps:
            self._returned.append((block.size, block.address))
        elif block.size:
            self._gpu.release(driver.cuMemFree, block.address)
            self._returned.append((block.size, None))

    def trim(self) -> None:
        """Give the free blocks back to the driver."""
        with self._lock:
            self._trim()

    def close(self) -> None:
        self._keeps = False
        self.trim()

    def _from_driver(self, size: int) -> int:
        if self._limit is not None and self._held + size > self._limit:
            raise DeviceFull(
                f"{size} more bytes would exceed gpu_mem_limit: {self._held} of {self._limit} "
                "are in use"
            )
        try:
            with self._gpu:
                address = int(call(driver.cuMemAlloc, size))
        except (DeviceFull, OverflowError):
            raise DeviceFull(
                f"the GPU has no room for {size} more bytes; the session holds {self._held}"
            ) from None
        self._held += size
        return address

    def _settle(self) -> None:
        while self._returned:
            size, address = self._returned.popleft()
            if address is None:
                self._held -= size
            else:
                heapq.heappush(self._free[size], address)

    def _trim(self) -> None:
        self._settle()
        while self._free:
            size, addresses = self._free.popitem()
            for address in addresses:
                self._gpu.release(driver.cuMemFree, address)
                self._held -= size


def _size_class(size: int) -> int:
    """Round up to a size class. There are four between each power of two and the next."""
    step = max(_SMALLEST_BLOCK, 1 << max(0, size.bit_length() - 3))
    return -(-size // step) * step
