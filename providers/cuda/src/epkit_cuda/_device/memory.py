"""Tensors on the GPU, as core sees them. Core gets one only after all writes to it are done."""

from __future__ import annotations

import math
from typing import Any

from cuda.bindings import driver

from epkit.sdk import Array, DataType, DeviceMemory, DeviceTensor, InvalidInput
from epkit_cuda._device import dlpack
from epkit_cuda._device.dlpack import Region
from epkit_cuda._device.gpu import call
from epkit_cuda._device.workspace import Workspace

_LEGACY_STREAM = 1  # The default stream, to both the driver and DLPack.


class CudaTensor(DeviceTensor):
    def __init__(self, region: Region, ordinal: int) -> None:
        self.dtype = region.dtype
        self.shape = region.shape
        self._region = region
        self._ordinal = ordinal

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.numpy.itemsize

    def data_ptr(self) -> int:
        return self._region.address

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a tensor on the GPU is only exported in place")
        return dlpack.to_capsule(self._region, self._ordinal, max_version)


class CudaMemory(DeviceMemory):
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._ordinal = workspace.gpu.ordinal

    def allocate(self, dtype: DataType, shape: tuple[int, ...]) -> CudaTensor:
        block = self._workspace.pool.allocate(math.prod(shape) * dtype.numpy.itemsize)
        return CudaTensor(Region(block.address, dtype, shape, block), self._ordinal)

    def upload(self, source: Array, target: DeviceTensor) -> None:
        self._move(driver.cuMemcpyHtoDAsync, _address(target), source.ctypes.data, source.nbytes)

    def download(self, source: DeviceTensor, target: Array) -> None:
        self._move(driver.cuMemcpyDtoHAsync, target.ctypes.data, _address(source), target.nbytes)

    def copy(self, source: DeviceTensor, target: DeviceTensor) -> None:
        assert isinstance(source, CudaTensor)
        self._move(driver.cuMemcpyDtoDAsync, _address(target), _address(source), source.nbytes)

    def synchronize(self) -> None:
        """Wait for other libraries, which may be filling a bound input. Our own work is done."""
        with self._workspace.lane():
            call(driver.cuStreamSynchronize, _LEGACY_STREAM)

    def from_dlpack(self, tensor: Any) -> CudaTensor | None:
        if tuple(tensor.__dlpack_device__()) != (dlpack.CUDA, self._ordinal):
            return None
        with self._workspace.lane() as lane:  # The exporter makes this stream wait for its work.
            try:
                capsule = tensor.__dlpack__(stream=int(lane.stream) or _LEGACY_STREAM)
            except (BufferError, RuntimeError, TypeError) as error:
                raise InvalidInput(f"the tensor cannot be shared: {error}") from error
        return CudaTensor(dlpack.from_capsule(capsule), self._ordinal)

    def from_pointer(self, address: int, dtype: DataType, shape: tuple[int, ...]) -> CudaTensor:
        return CudaTensor(Region(address, dtype, shape, None), self._ordinal)

    def _move(self, memcpy: Any, target: int, source: int, size: int) -> None:
        if size:
            with self._workspace.lane() as lane:
                call(memcpy, target, source, size, lane.stream)


def _address(tensor: DeviceTensor) -> int:
    assert isinstance(tensor, CudaTensor)
    return tensor.data_ptr()
