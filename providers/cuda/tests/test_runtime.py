"""Options, memory, streams, graphs, DLPack and profiles."""

import ctypes
import functools
import json
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cpu_testing import assert_same, normal, text_model
from cuda.bindings import driver
from cuda_testing import cuda_session

import epkit
from epkit_cuda._compiler import cache, nvrtc
from epkit_cuda._device.gpu import call, open_gpu

MODEL = text_model("""g (float[n, 8] x) => (float[n, 8] y) {
    [negate] negative = Neg(x)
    [grow] grown = Exp(negative)
    [normalise] y = Softmax(grown)
}""")


def check_run(session, x):
    weights = np.exp(np.exp(-x) - np.exp(-x).max(axis=1, keepdims=True))
    assert_same(session.run(None, {"x": x}), [weights / weights.sum(axis=1, keepdims=True)])


def test_options_that_clients_of_onnxruntime_pass():
    options = {
        "device_id": "0",
        "gpu_mem_limit": str(2**64 - 1),
        "arena_extend_strategy": "kNextPowerOfTwo",
        "cudnn_conv_algo_search": "EXHAUSTIVE",
        "do_copy_in_default_stream": True,
        "enable_cuda_graph": "1",
    }
    providers = [("CUDAExecutionProvider", options)]
    with epkit.InferenceSession(MODEL, providers=providers, strict=True) as session:
        check_run(session, normal(2, 8))
    with pytest.raises(epkit.InvalidOption, match="gpu_mem_limit"):
        cuda_session(MODEL, gpu_mem_limit=-1)
    assert "device_id is 99" in epkit.provider_status("cuda", {"device_id": 99}).unavailable.cause


def test_runs_that_repeat_are_replayed_and_allocate_nothing(stand_in):
    names = ("cuGraphLaunch", "cuLaunchKernel", "cuMemAlloc")
    with cuda_session(MODEL, pooled=True) as session:
        for seed in range(2):
            check_run(session, normal(3, 8, seed=seed))
        assert stand_in.counted(lambda: check_run(session, normal(3, 8, seed=2)), *names) == [
            1,
            0,
            0,
        ]
        # The second length is traced, and its plan serves the others.
        for length, counts in [(4, [0, 2, 0]), (5, [1, 0, 0]), (2, [1, 0, 0])]:
            run = functools.partial(check_run, session, normal(length, 8))
            assert stand_in.counted(run, *names) == counts
    with cuda_session(MODEL, pooled=True, enable_cuda_graph=False) as session:
        counts = stand_in.counted(lambda: [check_run(session, normal(3, 8)) for _ in "abc"], *names)
        assert counts[:2] == [0, 6]


def test_a_graph_whose_update_has_failed_is_not_used_again(stand_in):
    with cuda_session(MODEL, pooled=True) as session:
        for length in (3, 4, 5):
            check_run(session, normal(length, 8))
        stand_in.inject("cuGraphExecKernelNodeSetParams", 1, calls_before=1)
        with pytest.raises(epkit.Error, match="cuGraphExecKernelNodeSetParams"):
            check_run(session, normal(6, 8))
        check_run(session, normal(6, 8))


def test_a_replay_leaves_the_results_of_earlier_runs_alone():
    with cuda_session(MODEL, pooled=True) as session:
        feeds = [{"x": normal(3, 8, seed=seed)} for seed in range(5)]
        expected = [session.run(None, each)[0] for each in feeds]
        wrap = epkit.OrtValue.ortvalue_from_numpy
        kept = [session.run_with_ort_values(None, {"x": wrap(each["x"])})[0] for each in feeds]
        assert_same([each.numpy() for each in kept], expected, tolerance=0)


def test_threads_share_a_session():
    with cuda_session(MODEL, pooled=True) as session, ThreadPoolExecutor(6) as threads:
        inputs = [normal(1 + seed % 3, 8, seed=seed) for seed in range(90)]
        list(threads.map(lambda x: check_run(session, x), inputs))


def test_a_closed_session_leaves_no_memory_behind(stand_in):
    with cuda_session(MODEL) as session:
        check_run(session, normal(3, 8))
    before = stand_in.bytes_in_use()
    with cuda_session(MODEL, pooled=True) as session:
        check_run(session, normal(300, 8))
        assert stand_in.bytes_in_use() > before
    assert stand_in.bytes_in_use() <= before


def test_work_follows_what_the_user_has_queued_on_their_stream():
    gpu, x = open_gpu(0), normal(3, 8)
    with gpu:
        stream, address = call(driver.cuStreamCreate, 1), int(call(driver.cuMemAlloc, x.nbytes + 4))
    with cuda_session(MODEL, pooled=True, user_compute_stream=int(stream)) as session:
        for offset in (0, 0, 0, 4):  # The last is not aligned.
            x = x[::-1].copy() / 2
            with gpu:
                call(driver.cuMemcpyHtoDAsync, address + offset, x, x.nbytes, stream)
            binding = session.io_binding()
            binding.bind_input("x", "cuda", 0, np.float32, x.shape, address + offset)
            binding.bind_output("y")
            session.run_with_iobinding(binding)
            assert_same(binding.copy_outputs_to_cpu(), session.run(None, {"x": x}), tolerance=0)


@pytest.mark.parametrize("dtype", [np.float16, np.int64, np.bool_])
def test_dlpack_shares_memory_and_keeps_it_alive(dtype):
    array = normal(2, 3).astype(dtype)
    original = epkit.OrtValue.ortvalue_from_numpy(array, "cuda")
    address = original.data_ptr()

    class Foreign:
        __dlpack__, __dlpack_device__ = original.__dlpack__, original.__dlpack_device__

    shared = epkit.OrtValue.from_dlpack(Foreign())
    del Foreign.__dlpack__, Foreign.__dlpack_device__, original
    other = epkit.OrtValue.ortvalue_from_numpy(np.zeros_like(array), "cuda")
    assert shared.data_ptr() == address != other.data_ptr()
    assert shared.__dlpack_device__() == (2, 0)
    assert_same(shared.numpy(), array, tolerance=0)


def test_a_versioned_capsule_names_the_gpu():
    value = epkit.OrtValue.ortvalue_from_numpy(normal(2), "cuda")
    capsule = value.__dlpack__(max_version=(1, 0))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    start = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    assert ctypes.c_uint64.from_address(start + 32).value == value.data_ptr()
    assert ctypes.c_int32.from_address(start + 40).value == 2


def test_a_profile_times_each_kernel_and_names_its_nodes(tmp_path):
    with cuda_session(MODEL) as session, session.profile() as profile:
        check_run(session, normal(3, 8))
    profile.save(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    events = trace["traceEvents"] if isinstance(trace, dict) else trace
    timed = [
        json.dumps(each) for each in events if "blocks" in json.dumps(each) and each["dur"] > 0
    ]
    first, second = timed
    assert all(word in first for word in ("elementwise", "negate", "grow"))
    assert all(word in second for word in ("softmax", "normalise"))


SOURCE = 'extern "C" __global__ void one(int* x) { *x = 1; }'


def test_cubins_are_kept_and_damaged_ones_replaced(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("EPKIT_CUDA_CACHE", str(tmp_path))
    caplog.set_level(logging.INFO, "epkit.provider.cuda")

    def compiles(architecture=80):
        caplog.clear()
        assert nvrtc.compile_all([SOURCE], architecture)[SOURCE].image.startswith(b"\x7fELF")
        return "compiled 1 kernels" in caplog.text

    assert [compiles(), compiles()] == [True, False]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [compiles(), compiles(), compiles(90)] == [True, False, True]
    cache.prune(max_bytes=max(each.stat().st_size for each in tmp_path.iterdir()))
    assert len(list(tmp_path.iterdir())) == 1

    monkeypatch.setenv("EPKIT_CUDA_CACHE", str(next(tmp_path.iterdir())))
    assert compiles()
    assert "cannot be kept" in caplog.text
