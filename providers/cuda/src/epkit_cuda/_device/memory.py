"""Tensors on the GPU, as core sees them. No work of ours on one is under way between calls."""

from __future__ import annotations

import math
from typing import Any

from cuda.bindings import driver

from epkit.sdk import Array, DataType, DeviceMemory, DeviceTensor, InvalidInput
from epkit_cuda._device import dlpack
from epkit_cuda._device.dlpack import Region
from epkit_cuda._device.gpu import LEGACY_STREAM, call
from epkit_cuda._device.pool import Block, Loan
from epkit_cuda._device.workspace import Lane, Workspace

_MAX_UNSENT_BYTES = 64 << 10
"""Up to this size, a copy on the host is taken to be cheaper than a wait for the device."""


class CudaTensor(DeviceTensor):
    """Its memory lasts as long as `owner`.

    Attributes:
        is_blank: It has just been allocated, so nobody can be reading it.
        unsent: Its contents, if they are still on the host. A run sends them with its kernels.
    """

    is_blank = False
    unsent: bytes | None = None

    def __init__(
        self,
        workspace: Workspace,
        dtype: DataType,
        shape: tuple[int, ...],
        address: int,
        owner: object,
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.address = address
        self._owner = owner
        self._workspace = workspace

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.numpy.itemsize

    def send(self, lane: Lane) -> None:
        """Queue the copy of `unsent`. Another thread may be doing the same."""
        if (contents := self.unsent) is not None:
            lane.upload(contents, self.address)

    def data_ptr(self) -> int:
        """The address, at which the contents then are."""
        self.is_blank = False
        if self.unsent is not None:
            with self._workspace.lane() as lane:
                self.send(lane)
            self.unsent = None
        return self.address

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._workspace.gpu.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The contents are ready for any `stream`, whose work then precedes the block's reuse."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a tensor on the GPU is only exported in place")
        if isinstance(block := self._owner, Block) and block.loan is not Loan.ANY_STREAM:
            is_legacy = stream in (None, LEGACY_STREAM)
            block.loan = Loan.LEGACY_STREAM if is_legacy else Loan.ANY_STREAM
        region = Region(self.data_ptr(), self.dtype, self.shape, self._owner)
        return dlpack.to_capsule(region, self._workspace.gpu.ordinal, max_version)


class CudaMemory(DeviceMemory):
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def allocate(self, dtype: DataType, shape: tuple[int, ...]) -> CudaTensor:
        block = self._workspace.pool.allocate(math.prod(shape) * dtype.numpy.itemsize)
        tensor = CudaTensor(self._workspace, dtype, shape, block.address, block)
        tensor.is_blank = True
        return tensor

    def upload(self, source: Array, target: DeviceTensor) -> None:
        assert isinstance(target, CudaTensor)
        if target.is_blank and 0 < source.nbytes <= _MAX_UNSENT_BYTES:
            target.is_blank, target.unsent = False, source.tobytes()
        else:
            self._move(
                driver.cuMemcpyHtoDAsync, _address(target), source.ctypes.data, source.nbytes
            )

    def download(self, source: DeviceTensor, target: Array) -> None:
        self._move(driver.cuMemcpyDtoHAsync, target.ctypes.data, _address(source), target.nbytes)

    def copy(self, source: DeviceTensor, target: DeviceTensor) -> None:
        assert isinstance(source, CudaTensor)
        self._move(driver.cuMemcpyDtoDAsync, _address(target), _address(source), source.nbytes)

    def synchronize_device(self) -> None:
        with self._workspace.gpu:
            call(driver.cuCtxSynchronize)

    def from_dlpack(self, tensor: Any) -> CudaTensor | None:
        if tuple(tensor.__dlpack_device__()) != (dlpack.CUDA, self._workspace.gpu.ordinal):
            return None
        with self._workspace.lane() as lane:  # The exporter makes this stream wait for its work.
            try:
                capsule = tensor.__dlpack__(stream=int(lane.stream) or LEGACY_STREAM)
            except (BufferError, RuntimeError, TypeError) as error:
                raise InvalidInput(f"the tensor cannot be shared: {error}") from error
        address, dtype, shape, owner = dlpack.from_capsule(capsule)
        return CudaTensor(self._workspace, dtype, shape, address, owner)

    def from_pointer(self, address: int, dtype: DataType, shape: tuple[int, ...]) -> CudaTensor:
        if address >= 2**63:
            raise InvalidInput(f"{address:#x} is not an address on the GPU")
        return CudaTensor(self._workspace, dtype, shape, address, None)

    def _move(self, memcpy: Any, target: int, source: int, size: int) -> None:
        if size:
            with self._workspace.lane() as lane:
                call(memcpy, target, source, size, lane.stream)


def _address(tensor: DeviceTensor) -> int:
    assert isinstance(tensor, CudaTensor)
    return tensor.data_ptr()
