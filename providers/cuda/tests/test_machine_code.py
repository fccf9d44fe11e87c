"""What stands in for timings: no spills to speak of, and tensor cores where they are meant."""

import machine_code

from epkit_cuda._compiler import kernels, nvrtc


def test_every_kernel_is_in_order_for_sm_80():
    assert list(machine_code.find_faults(80)) == []


def test_full_float32_stays_off_the_tensor_cores():
    source = kernels.tiled("gemm", "float32", 64).source
    listing = machine_code.disassemble(nvrtc.compile_all([source], 80)[source].image)
    assert "FFMA" in listing
    assert "HMMA" not in listing
