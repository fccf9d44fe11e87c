"""A session's device memory. Allocating from the driver is slow, so blocks are kept and reused.

Every call into the provider waits for its own work before it releases a block. So any stream may
take a free block, once a library that it was lent to has finished with it too.
"""

from __future__ import annotations

import enum
import itertools
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import NamedTuple

from cuda.bindings import driver

from epkit_cuda._device.gpu import LEGACY_STREAM, DeviceFull, Gpu, call
from epkit_cuda._log import logger

_SMALLEST_BLOCK = 512
_ALWAYS_KEPT = 16 << 20
"""So many free bytes are not worth giving back."""


class Loan(enum.Enum):
    """Where another library may have queued work on a block.

    A stream of its own may be destroyed before the block returns, and the driver does not check
    handles. So the whole device stands in for such a stream.
    """

    LEGACY_STREAM = enum.auto()
    ANY_STREAM = enum.auto()


class Block:
    """Device memory that returns to the pool when its last reference is dropped."""

    loan: Loan | None = None

    def __init__(self, pool: Pool, address: int, size: int) -> None:
        self.pool = pool
        self.address = address
        self.size = size

    def __del__(self) -> None:
        if self.pool.keeps:
            self.pool.returned.append((self.size, self.address, self.loan))
        else:
            self.pool.free(self)


class _LastingBlock(Block):
    def __del__(self) -> None:
        self.pool.free(self)


class Places(NamedTuple):
    """Addresses, and for each the block that it lies in."""

    addresses: Sequence[int]
    blocks: Sequence[Block]


class Pool:
    """Before it grows by a block, it gives back smaller ones that a workload has outgrown.

    Those that have been idle longest go, until no more is free than was ever in use at one time.
    Larger blocks stay: they serve smaller requests, and freeing them would make it thrash.

    If `keeps` is false, each block is a driver allocation of its exact size, not reused.
    """

    def __init__(self, gpu: Gpu, limit: int | None, keeps: bool) -> None:
        self._gpu = gpu
        self._limit = limit
        self.keeps = keeps
        self._held = 0
        self._reusable_bytes = 0
        self._most_in_use = 0
        self._lock = threading.Lock()
        # Addresses by size, with the size that has been idle longest first. The lowest
        # address is taken first, so that equal runs get equal blocks.
        self._free: OrderedDict[int, list[int]] = OrderedDict()
        # A finaliser may run while the lock is held, so it only appends its block to this queue.
        self.returned: deque[tuple[int, int | None, Loan | None]] = deque()

    def allocate(self, size: int) -> Block:
        return self._allocate(size, 1)[0]

    def allocate_apart(self, size: int, count: int) -> Places:
        return _places(self._allocate(size, count))

    def allocate_together(self, size: int, count: int) -> Places:
        """Equal parts of one block, for tensors that are kept and dropped together."""
        if not (self.keeps and size and count):
            return self.allocate_apart(size, count)
        stride = size + -size % _SMALLEST_BLOCK
        block = self.allocate(stride * count)
        return Places(range(block.address, block.address + stride * count, stride), [block] * count)

    def allocate_scratch(self, sizes: Sequence[int]) -> Places:
        """Parts of one block. That may be far too large, since it returns when the run ends."""
        if not self.keeps:
            return _places([self.allocate_lasting(size) for size in sizes])
        rounded = [size + -size % _SMALLEST_BLOCK for size in sizes]
        (block,) = self._allocate(sum(rounded), 1, slack=math.inf)
        *addresses, _end = itertools.accumulate(rounded, initial=block.address)
        return Places(addresses, [block] * len(sizes))

    def allocate_lasting(self, size: int) -> Block:
        """A block, such as a weight's, that is neither rounded up nor kept for reuse."""
        if size == 0:
            return _LastingBlock(self, 0, 0)
        with self._lock:
            self._settle()
            try:
                return _LastingBlock(self, self._from_driver(size), size)
            except DeviceFull as full:
                return self._after_trimming(size, full)

    def free(self, block: Block) -> None:
        if block.size:
            if block.loan:
                self._gpu.release(_await_borrower, block.loan)
            self._gpu.release(driver.cuMemFree, block.address)
            self.returned.append((block.size, None, None))

    def trim(self) -> None:
        """Give the free blocks back to the driver."""
        with self._lock:
            self._settle()
            self._shrink_to(0)

    def close(self) -> None:
        self.keeps = False
        self.trim()

    def _allocate(self, size: int, count: int, slack: float = 2) -> list[Block]:
        """Blocks that are up to `slack` times as large as the class of `size`."""
        if not (self.keeps and size and count):
            return [self.allocate_lasting(size) for _ in range(count)]
        wanted, blocks = _size_class(size), list[Block]()
        with self._lock:
            self._settle()
            while len(blocks) < count:
                if found := self._smallest_free(wanted, slack * wanted):
                    blocks += self._take(found, count - len(blocks))
                else:
                    blocks.append(self._grow(size, wanted))
        return blocks

    def _smallest_free(self, least: int, most: float) -> int | None:
        if self._free.get(least):
            return least
        sizes = [size for size, free in self._free.items() if free and least < size <= most]
        return min(sizes, default=None)

    def _take(self, size: int, count: int) -> list[Block]:
        free = self._free[size]
        free.sort()
        addresses, free[:count] = free[:count], []
        return [Block(self, address, size) for address in addresses]

    def _grow(self, size: int, wanted: int) -> Block:
        in_use = self._reusable_bytes - self._free_bytes() + wanted
        self._most_in_use = max(self._most_in_use, in_use)
        self._shrink_to(max(self._most_in_use, _ALWAYS_KEPT), below=wanted)
        try:
            block = Block(self, self._from_driver(wanted), wanted)
        except DeviceFull as full:
            return self._after_trimming(size, full)
        self._reusable_bytes += wanted
        return block

    def _after_trimming(self, size: int, full: DeviceFull) -> Block:
        logger.info("%s; giving back the pool's free blocks, and trying again", full.cause)
        self._shrink_to(0)
        return _LastingBlock(self, self._from_driver(size), size)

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
        """Take in the blocks that have been returned."""
        last_size, free = 0, []
        while self.returned:
            size, address, loan = self.returned.popleft()
            if loan:
                self._gpu.release(_await_borrower, loan)
            if address is None:
                self._held -= size
                continue
            if size != last_size:
                last_size, free = size, self._free.setdefault(size, [])
                self._free.move_to_end(size)
            free.append(address)

    def _free_bytes(self) -> int:
        return sum(size * len(addresses) for size, addresses in self._free.items())

    def _shrink_to(self, kept: int, below: float = math.inf) -> None:
        excess = self._free_bytes() - kept
        for size, addresses in self._free.items():
            while addresses and excess > 0 and size < below:
                self._gpu.release(driver.cuMemFree, addresses.pop())
                self._held -= size
                self._reusable_bytes -= size
                excess -= size


def _places(blocks: Sequence[Block]) -> Places:
    return Places([block.address for block in blocks], blocks)


def _await_borrower(loan: Loan) -> None:
    if loan is Loan.LEGACY_STREAM:
        call(driver.cuStreamSynchronize, LEGACY_STREAM)
    else:
        call(driver.cuCtxSynchronize)


def _size_class(size: int) -> int:
    """Round up to a size class. There are four between each power of two and the next."""
    step = max(_SMALLEST_BLOCK, 1 << max(0, size.bit_length() - 3))
    return -(-size // step) * step
