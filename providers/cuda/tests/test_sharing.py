"""Sharing the GPU with other libraries: their streams, their captures, and memory lent to them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cpu_testing import assert_same, normal, text_model
from cuda.bindings import driver
from cuda_testing import cuda_session

import epkit
from epkit_cuda._device.gpu import call, open_gpu
from epkit_cuda._device.pool import Pool

MODEL = text_model("g (float[n, 8] x) => (y) { s = Softmax(x) t = Softmax(s) y = Neg(t) }")
LEGACY, NON_BLOCKING = 1, 1


@pytest.fixture
def gpu():
    opened = open_gpu(0)
    with opened:
        yield opened


@pytest.fixture
def side_stream(gpu):
    stream = call(driver.cuStreamCreate, NON_BLOCKING)
    yield int(stream)
    call(driver.cuStreamDestroy, stream)


def on_gpu(array):
    return epkit.OrtValue.ortvalue_from_numpy(array, "cuda")


@pytest.mark.parametrize("on_the_side", [False, True])
def test_synchronizing_inputs_waits_for_every_stream(side_stream, on_the_side):
    x, value = normal(3, 8), on_gpu(np.zeros((3, 8), np.float32))
    with cuda_session(MODEL) as session:
        binding, address = session.io_binding(), value.data_ptr()
        binding.bind_input("x", "cuda", 0, np.float32, x.shape, address)
        binding.bind_output("y")
        expected = session.run(None, {"x": x})
        call(driver.cuMemcpyHtoDAsync, address, x, x.nbytes, side_stream if on_the_side else 0)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), expected, tolerance=0)


def test_another_thread_may_wait_for_the_device_at_any_time(gpu, monkeypatch):
    statuses = []

    def wait_for_device():
        with gpu:
            statuses.extend(driver.cuCtxSynchronize())

    def interrupt(function):
        def interrupted(*arguments):
            other.submit(wait_for_device).result()
            return function(*arguments)

        monkeypatch.setattr(driver, function.__name__, interrupted)

    with cuda_session(MODEL, pooled=True) as session, ThreadPoolExecutor(1) as other:
        interrupt(driver.cuLaunchKernel)
        interrupt(driver.cuGraphAddKernelNode)
        results = [session.run(None, {"x": normal(3, 8)}) for _ in range(3)]
    assert statuses == [driver.CUresult.CUDA_SUCCESS] * 6  # Three launches, and then three nodes.
    assert_same(results[2], results[0], tolerance=0)


def test_a_run_leaves_another_librarys_capture_alone(side_stream):
    x, y = on_gpu(normal(3, 8)), on_gpu(normal(3, 8))
    with cuda_session(MODEL, pooled=True) as session, ThreadPoolExecutor(1) as other:
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", x)
        binding.bind_ortvalue_output("y", y)
        for _ in range(2):
            session.run_with_iobinding(binding)
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call(driver.cuStreamBeginCapture, side_stream, mode)
        try:
            other.submit(session.run_with_iobinding, binding).result()
        finally:
            call(driver.cuGraphDestroy, call(driver.cuStreamEndCapture, side_stream))


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("stream", [None, LEGACY, "side"])
def test_a_block_is_not_reused_before_its_consumer_has_read_it(side_stream, stream, pooled):
    stream = side_stream if stream == "side" else stream
    kept = on_gpu(np.zeros((3, 8), np.float32))
    with cuda_session(MODEL, pooled=pooled) as session:
        (y,) = session.run_with_ort_values(None, {"x": normal(3, 8)})
        expected, capsule = y.numpy(), y.__dlpack__(stream=stream)
        call(driver.cuMemcpyDtoDAsync, kept.data_ptr(), y.data_ptr(), 96, stream or LEGACY)
        del y, capsule
        session.run(None, {"x": normal(3, 8, seed=1)})
        call(driver.cuCtxSynchronize)
    assert_same(kept.numpy(), expected, tolerance=0)


def test_a_consumer_may_destroy_its_stream_before_it_returns_the_block(gpu):
    with cuda_session(MODEL, pooled=True) as session:
        (y,) = session.run_with_ort_values(None, {"x": normal(3, 8)})
        stream = call(driver.cuStreamCreate, NON_BLOCKING)
        expected, capsule = y.numpy(), y.__dlpack__(stream=int(stream))
        call(driver.cuStreamDestroy, stream)
        del y, capsule
        assert_same(session.run(None, {"x": normal(3, 8)}), [expected], tolerance=0)


def test_a_value_has_its_contents_as_they_were_given(gpu):
    x, seen = normal(3, 8), np.zeros((3, 8), np.float32)
    value = on_gpu(source := x.copy())
    source[...] = 0
    for expected in (x, -x):
        call(driver.cuMemcpyDtoHAsync, seen, value.data_ptr(), seen.nbytes, LEGACY)
        call(driver.cuStreamSynchronize, LEGACY)
        assert_same(seen, expected, tolerance=0)
        value.update_inplace(-x)


def test_the_pool_gives_back_sizes_that_a_growing_cache_has_left(gpu):
    pool, cache = Pool(gpu, limit=None, keeps=True), []
    for size in range(1 << 16, 1 << 21, 1 << 15):
        cache = pool.allocate_apart(size, 8).blocks
    most_in_use = 2 * sum(block.size for block in cache)
    assert pool._held <= 2 * most_in_use
    pool.close()


def test_the_pool_serves_sizes_that_come_and_go_without_the_driver(gpu, stand_in):
    pool, sizes = (
        Pool(gpu, limit=None, keeps=True),
        np.random.default_rng(0).integers(1 << 24, size=300),
    )

    def serve(sizes):
        for size in sizes.tolist():
            blocks = (
                pool.allocate(size // 4),
                pool.allocate_scratch([size, size // 2]),
            )
            del blocks

    serve(sizes[:200])
    assert stand_in.counted(lambda: serve(sizes[200:]), "cuMemAlloc")[0] <= 2
    pool.close()
