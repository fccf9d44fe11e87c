"""What stands in for timings: no spills to speak of, and tensor cores where they are meant."""

import machine_code
import pytest

from epkit.sdk import DataType
from epkit_cuda._compiler import kernels, nvrtc


def test_every_kernel_is_in_order_for_sm_80():
    assert list(machine_code.find_faults(80)) == []


def test_no_access_is_wider_than_the_alignment_on_sm_100():
    if 100 not in nvrtc.known_architectures():
        pytest.skip("this NVRTC does not know sm_100")
    # These have 8 floats to a thread. `make cuda-kernels` checks all the others too.
    faults = machine_code.find_faults(100, lambda kernel: kernel.name in ("gemv", "add_slices"))
    assert list(faults) == []


def test_full_float32_stays_off_the_tensor_cores():
    source = kernels.tiled("gemm", DataType.FLOAT, False, 64).source
    listing = machine_code.disassemble(nvrtc.compile_all([source], 80)[source].image)
    assert "FFMA" in listing
    assert "HMMA" not in listing
