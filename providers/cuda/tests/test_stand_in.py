"""The stand-in catches planted bugs. Each kernel is also run without its bug, and is then right."""

import ctypes

import numpy as np
import pytest
from cuda.bindings import driver

from epkit.errors import DeviceError, DeviceLost
from epkit_cuda._compiler.kernels import Kernel
from epkit_cuda._device.gpu import call, open_gpu

COUNT = 64
NUMBERS = np.arange(COUNT, dtype=np.float32)

# With `bug`, each body does something that a GPU forbids, or leaves undefined.
FAULTS = {
    "write past the end": ("y[i + bug] = x[i];", NUMBERS, "out of bounds: 4 bytes at 256"),
    "read before the start": ("y[i] = x[i - bug];", NUMBERS, "in ld.global"),
    "misaligned vector": (
        "if (i < 8) reinterpret_cast<float4*>(y)[i] = *reinterpret_cast<float4*>(x + 4 * i + bug);"
        "if (i >= 32) y[i] = x[i];",
        NUMBERS,
        "misaligned",
    ),
    "shared memory overrun": (
        "tile[i + bug] = x[i]; __syncthreads(); y[i] = tile[i];",
        NUMBERS,
        "in shared memory of 256",
    ),
    "no barrier before a read": (
        "tile[i] = x[i]; if (!bug) __syncthreads(); y[i] = tile[63 - i];",
        NUMBERS[::-1],
        "a race between warps",
    ),
    "no barrier before reuse": (
        "tile[i] = x[i]; __syncthreads(); const float seen = tile[63 - i];"
        "if (!bug) __syncthreads(); tile[i] = seen; __syncthreads(); y[i] = tile[63 - i];",
        NUMBERS,
        "a race between warps",
    ),
    "a barrier that some lanes miss": (
        "y[i] = 0; if (i % 2 || !bug) { __syncthreads(); y[i] += x[i]; }"
        "y[i] = __shfl_sync(~0u, y[i], i % 32);",
        NUMBERS,
        "wait in different places",
    ),
    "a shuffle from a lane that left": (
        "if (bug && i % 32 == 1) return; y[i] = __shfl_xor_sync(~0u, x[i ^ 1], 1);",
        NUMBERS,
        "does not take part",
    ),
}


@pytest.fixture
def gpu(stand_in):
    opened = open_gpu(0)
    with opened:
        yield opened


def launch(gpu, body, bug, *, wait=True):
    source = f"""extern "C" __global__ void planted(float* x, float* y, int bug) {{
        __shared__ float tile[{COUNT}];
        const int i = threadIdx.x;
        {body}
    }}"""
    (function,) = gpu.functions([Kernel("planted", source)])
    stream = call(driver.cuStreamCreate, 1)
    x, y = (int(call(driver.cuMemAlloc, NUMBERS.nbytes)) for _ in range(2))
    arguments = ((x, y, bug), (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int))
    result = np.zeros_like(NUMBERS)
    call(driver.cuMemcpyHtoDAsync, x, NUMBERS, NUMBERS.nbytes, stream)
    call(driver.cuLaunchKernel, function, 1, 1, 1, COUNT, 1, 1, 0, stream, arguments, 0)
    call(driver.cuMemcpyDtoHAsync, result, y, result.nbytes, stream)
    early = result.copy()
    call(driver.cuStreamDestroy, stream)
    return result if wait else early


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_bug_faults(gpu, stand_in, either_order, name):
    body, expected, complaint = FAULTS[name]
    np.testing.assert_array_equal(launch(gpu, body, bug=0), expected)
    with pytest.raises(DeviceLost):
        launch(gpu, body, bug=1)
    assert complaint in stand_in.last_fault()
    with pytest.raises(DeviceLost):  # It is sticky.
        call(driver.cuMemAlloc, 4)


@pytest.mark.parametrize(
    "body",
    [
        "if (!bug) y[i] = x[i];",
        "if (!bug) tile[i] = x[i]; __syncthreads(); y[i] = tile[i];",
        """tile[i] = x[i];
        const unsigned target = __cvta_generic_to_shared(tile + i);
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(target), "l"(x + i) : "memory");
        asm volatile("cp.async.commit_group;");
        if (bug) asm volatile("cp.async.wait_group 1;" ::: "memory");
        else asm volatile("cp.async.wait_group 0;" ::: "memory");
        y[i] = tile[i];""",  # noqa: E501
    ],
    ids=["an output left unwritten", "shared memory left unwritten", "too lax a wait for a copy"],
)
def test_a_planted_bug_gives_nan(gpu, body):
    np.testing.assert_array_equal(launch(gpu, body, bug=0), NUMBERS)
    assert np.isnan(launch(gpu, body, bug=1)).all()


def test_work_is_not_done_before_it_is_waited_for(gpu):
    assert not launch(gpu, "y[i] = x[i];", bug=0, wait=False).any()


def test_a_wait_covers_only_the_streams_that_it_should(gpu):
    address, targets = call(driver.cuMemAlloc, 4), np.zeros((2, 4), np.uint8)
    blocking, non_blocking = (call(driver.cuStreamCreate, flags) for flags in (0, 1))
    for stream, target in zip((blocking, non_blocking), targets, strict=True):
        call(driver.cuMemcpyDtoHAsync, target, address, 4, stream)
    call(driver.cuStreamSynchronize, 0)
    assert targets.any(axis=1).tolist() == [True, False]
    call(driver.cuCtxSynchronize)
    assert targets.all()


def test_waiting_for_the_device_breaks_a_capture(gpu):
    stream, modes = call(driver.cuStreamCreate, 1), driver.CUstreamCaptureMode
    call(driver.cuStreamBeginCapture, stream, modes.CU_STREAM_CAPTURE_MODE_RELAXED)
    with pytest.raises(DeviceError, match="CAPTURE_UNSUPPORTED"):
        call(driver.cuCtxSynchronize)
    with pytest.raises(DeviceError, match="CAPTURE_INVALIDATED"):
        call(driver.cuStreamEndCapture, stream)


def test_an_unknown_instruction_is_refused_when_it_is_loaded(gpu, stand_in):
    with pytest.raises(DeviceError, match="INVALID_PTX"):
        launch(gpu, 'if (bug) asm volatile("nanosleep.u32 1;");', bug=0)
    assert "nanosleep" in stand_in.last_fault()


def test_calls_need_a_current_context(stand_in):
    open_gpu(0)
    with pytest.raises(DeviceError, match="INVALID_CONTEXT"):
        call(driver.cuMemAlloc, 4)


def test_freed_memory_cannot_be_copied(gpu):
    address = call(driver.cuMemAlloc, 4)
    call(driver.cuMemFree, address)
    with pytest.raises(DeviceError, match="INVALID_VALUE"):
        call(driver.cuMemcpyHtoDAsync, address, NUMBERS, 4, 0)
