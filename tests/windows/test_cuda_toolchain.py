"""The CUDA provider on Windows, as far as it goes without a GPU."""

import dataclasses

import pytest

import epkit
from tests.systems import ON_WINE, only_on_windows

pytestmark = only_on_windows

STEP = "constexpr float kStep = 2;"


@pytest.mark.skipif(not ON_WINE, reason="only Wine is sure to have no NVIDIA driver")
def test_discovery_names_the_missing_driver():
    assert "nvcuda.dll cannot be loaded" in epkit.provider_status("cuda").unavailable.cause


def test_nvrtc_compiles_a_kernel_with_headers_in_folders_that_are_not_ascii(tmp_path, monkeypatch):
    from epkit_cuda._compiler import cache, nvrtc

    for folder, header, text in [("José", "one", "#include <step.h>"), ("模型 Жук", "step", STEP)]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{header}.h").write_text(text)
    toolchain = nvrtc._toolchain()
    folders = (*toolchain.include_folders, *tmp_path.iterdir())
    toolchain = dataclasses.replace(toolchain, include_folders=folders)
    monkeypatch.setattr(nvrtc, "_toolchain", lambda: toolchain)
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path))
    monkeypatch.delenv("EPKIT_CUDA_CACHE", raising=False)
    source = """
        #include <cuda_fp16.h>
        #include <cuda/std/cstdint>
        #include <one.h>
        extern "C" __global__ void advance(__half* x) { x[threadIdx.x] += __float2half(kStep); }"""
    cubin = nvrtc.compile_all([source], 80)[source]
    assert cubin.image.startswith(b"\x7fELF")
    assert b"advance" in cubin.image
    (entry,) = (tmp_path / "epkit-cuda").iterdir()
    assert cache.load(entry.stem) == cubin
