"""These tests need a process of their own: the stand-in would be a GPU to every other test."""

import ctypes
import gc
import importlib.util
import os

import pytest

if all(map(importlib.util.find_spec, ("epkit_cuda", "cuda"))):
    import cuda_driver

    ON_STAND_IN = cuda_driver.choose()
else:
    ON_STAND_IN = False
    collect_ignore_glob = ["test_[!i]*.py"]  # All but test_installation.py, which says why.


def pytest_report_header():
    return f"CUDA driver: {'the stand-in' if ON_STAND_IN else 'the real one, if any'}"


class StandIn:
    """The controls that stand_in/device.cpp exports."""

    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so.1")
        self._library.stand_in_count.restype = ctypes.c_int64
        self._library.stand_in_bytes_in_use.restype = ctypes.c_size_t
        self._library.stand_in_last_fault.restype = ctypes.c_char_p

    def inject(self, entry_point, code, *, calls_before=0, times=1):
        self._library.stand_in_inject(entry_point.encode(), code, calls_before, times)

    def count(self, name):
        return self._library.stand_in_count(name.encode())

    def counted(self, action, *names):
        """How much each count grows during `action`."""
        before = [self.count(name) for name in names]
        action()
        return [self.count(name) - start for name, start in zip(names, before, strict=True)]

    def bytes_in_use(self):
        gc.collect()
        return self._library.stand_in_bytes_in_use()

    def leave_room_for(self, size):
        self._library.stand_in_set_capacity(ctypes.c_size_t(self.bytes_in_use() + size))

    def run_backwards(self):
        self._library.stand_in_run_backwards(1)

    def skip_kernels(self):
        self._library.stand_in_skip_kernels(1)

    def last_fault(self):
        return self._library.stand_in_last_fault().decode()

    def reset(self):
        self._library.stand_in_reset()


@pytest.fixture
def stand_in():
    if not ON_STAND_IN:
        pytest.skip("needs the stand-in driver's controls")
    controls = StandIn()
    yield controls
    controls.reset()


@pytest.fixture(params=["forwards", "backwards"])
def either_order(request):
    """A missing barrier can hide in one order of warps, and seldom in both."""
    if request.param == "backwards":
        request.getfixturevalue("stand_in").run_backwards()


@pytest.fixture
def plan_for(monkeypatch):
    """Sets how many multiprocessors the provider tries to fill, and so which kernels it picks."""
    from epkit_cuda._device.gpu import open_gpu

    return lambda count: monkeypatch.setattr(open_gpu(0), "multiprocessors", count)


@pytest.fixture
def small_gpu(plan_for):
    """On any GPU, small problems reach the large tiles, and the launches are the same."""
    plan_for(4)


@pytest.fixture
def without_stand_in():
    """An environment for a child process, in which only a real driver can be found."""
    if not ON_STAND_IN:
        pytest.skip("this machine has a driver")
    return {**os.environ, "LD_LIBRARY_PATH": ""}
