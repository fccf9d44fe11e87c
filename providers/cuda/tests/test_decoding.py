"""Caches in place, bound outputs, and how many calls of the driver a token takes."""

import functools

import numpy as np
import pytest
from cpu_testing import assert_same, cpu_session, node_model, normal, text_model
from cuda_decoders import VOCABULARY, GrowingCache, SharedCache, llama
from cuda_testing import cuda_session, launches, run_cuda

import epkit

LAYERS = 2
CACHES = {"growing": GrowingCache, "shared": functools.partial(SharedCache, capacity=40)}
UPDATE = "cuGraphExecKernelNodeSetParams"
WAITS = ("cuStreamSynchronize", "cuCtxSynchronize")


def on_gpu(array):
    return epkit.OrtValue.ortvalue_from_numpy(array, "cuda")


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("batch", [1, 2])
def test_decoding_agrees_with_the_cpu(kind, batch):
    random = np.random.default_rng(0)
    with cuda_session(llama(LAYERS), pooled=batch == 1) as session:
        decoder = CACHES[kind](session, LAYERS, batch=batch)
        oracle = CACHES[kind](cpu_session(llama(LAYERS)), LAYERS, batch=batch, device="cpu")
        for count in (5, 1, 1, 1, 1, 1, *[3] * (batch == 1), 1):
            tokens = random.integers(VOCABULARY, size=(batch, count))
            assert_same(decoder.feed(tokens), oracle.feed(tokens), 1e-4)
        for name, cache in decoder.cache.items():
            assert_same(cache.numpy(), oracle.cache[name].numpy(), 1e-4)


@pytest.mark.parametrize(("kind", "updates"), [("growing", 2 + 2 * 8), ("shared", 1)])
def test_the_driver_calls_of_a_token(stand_in, kind, updates):
    stand_in.skip_kernels()
    expected = {
        "cuGraphLaunch": 1,
        "cuLaunchKernel": 0,
        "cuMemcpyHtoDAsync": 2,  # The token and the mask.
        "cuMemcpyDtoDAsync": 0,
        "cuMemcpyDtoHAsync": 1,
        "cuStreamSynchronize": 2,  # For the kernels, and for the copy of the logits.
        "cuCtxSynchronize": 0,
        "cuMemAlloc": 0,
    }
    with cuda_session(llama(8), pooled=True) as session:
        decoder, token = CACHES[kind](session, 8), np.ones((1, 1), np.int64)
        decoder.feed(np.ones((1, 33), np.int64))
        for _ in range(4):
            decoder.feed(token)
        *counts, updated, calls = stand_in.counted(
            lambda: decoder.feed(token), *expected, UPDATE, "calls"
        )
    assert dict(zip(expected, counts, strict=True)) == expected
    assert updated <= updates
    assert calls == sum(counts) + updated + 4  # The context is pushed and popped twice.


SCATTER = """g (float[1, 4, 2] cache, float[1, 1, 2] row, int64[1] at) => ({}) {{
    updated = TensorScatter<axis = 1>(cache, row, at)
    {}
}}"""


def bound_to_itself(session, cache, *others):
    binding = session.io_binding()
    binding.bind_ortvalue_input("cache", cache)
    binding.bind_ortvalue_output("updated", cache)
    for name in others:
        binding.bind_output(name)
    return binding


def append(session, binding, at, number):
    binding.bind_cpu_input("row", np.full((1, 1, 2), number, np.float32))
    binding.bind_cpu_input("at", np.array([at]))
    session.run_with_iobinding(binding)


def test_a_bound_cache_is_updated_in_place_with_one_wait(stand_in):
    cache = on_gpu(np.zeros((1, 4, 2), np.float32))
    with cuda_session(text_model(SCATTER.format("updated", ""), opset=24), pooled=True) as session:
        binding = bound_to_itself(session, cache)
        append(session, binding, 0, 5)
        names = ("kernels", "cuMemcpyDtoDAsync", *WAITS)
        assert stand_in.counted(lambda: append(session, binding, 2, 7), *names) == [1, 0, 1, 0]
    assert cache.numpy()[0, :, 0].tolist() == [5, 0, 7, 0]


def test_a_feed_that_is_not_bound_as_an_output_stays_as_it_is():
    cache = on_gpu(np.zeros((1, 4, 2), np.float32))
    with cuda_session(text_model(SCATTER.format("updated", ""), opset=24)) as session:
        append(session, bound_to_itself(session, cache), 0, 5)
        feeds = {"cache": cache, "row": np.ones((1, 1, 2), np.float32), "at": np.array([1])}
        assert session.run(None, feeds)[0][0, :, 0].tolist() == [5, 1, 0, 0]
    assert cache.numpy()[0, :, 0].tolist() == [5, 0, 0, 0]


@pytest.mark.parametrize(("reads", "expected"), [("cache", 0), ("updated", 5)])
def test_another_output_made_from_a_cache_has_its_own_memory(reads, expected):
    model = text_model(SCATTER.format("other, updated", f"other = Identity({reads})"), opset=24)
    cache = on_gpu(np.zeros((1, 4, 2), np.float32))
    with cuda_session(model) as session:
        binding = bound_to_itself(session, cache, "other")
        append(session, binding, 0, 5)
        assert binding.copy_outputs_to_cpu()[1][0, :, 0].tolist() == [expected, 0, 0, 0]
    assert cache.numpy()[0, :, 0].tolist() == [5, 0, 0, 0]


def test_a_position_out_of_range_leaves_the_cache_as_it_was():
    cache = on_gpu(np.zeros((1, 4, 2), np.float32))
    with cuda_session(text_model(SCATTER.format("updated", ""), opset=24)) as session:
        binding = bound_to_itself(session, cache)
        with pytest.raises(epkit.InvalidInput, match="out of range") as error:
            append(session, binding, 4, 5)
    assert "undefined" not in str(error.value)
    assert not cache.numpy().any()


def test_a_shared_cache_that_is_full_is_an_error_and_keeps_its_contents():
    with cuda_session(llama(1)) as session:
        decoder = SharedCache(session, 1, capacity=3)
        decoder.feed(np.ones((1, 3), np.int64))
        before = [each.numpy() for each in decoder.cache.values()]
        with pytest.raises(epkit.InvalidInput, match=r"present.0.key.*shape"):
            decoder.feed(np.ones((1, 1), np.int64))
        assert_same([each.numpy() for each in decoder.cache.values()], before, tolerance=0)


@pytest.mark.parametrize("capacity", [2, 6])
@pytest.mark.parametrize("last", [-1, 6])
def test_a_last_key_outside_the_cache_is_an_error(capacity, last):
    x, past = normal(1, 1, 6), normal(1, 1, capacity, 6)
    inputs = (x, x, x, past, past, np.int32([last]), np.int32(3))
    heads = {"num_heads": 1, "kv_num_heads": 1}
    with pytest.raises(epkit.InvalidInput, match="out of range"):
        run_cuda(*node_model("com.microsoft.GroupQueryAttention", *inputs, outputs=3, **heads))


def test_a_cache_that_is_not_aligned_is_still_updated():
    memory = on_gpu(np.zeros(9, np.float32))
    with cuda_session(text_model(SCATTER.format("updated", ""), opset=24)) as session:
        binding, place = session.io_binding(), (np.float32, (1, 4, 2), memory.data_ptr() + 4)
        binding.bind_input("cache", "cuda", 0, *place)
        binding.bind_output("updated", "cuda", 0, *place)
        append(session, binding, 1, 5)
    assert memory.numpy().tolist() == [0, 0, 0, 5, 5, 0, 0, 0, 0]


def test_an_output_is_written_straight_into_its_buffer(stand_in):
    x, y = normal(5, 8), on_gpu(np.zeros((5, 8), np.float32))
    with cuda_session(text_model("g (float[n, 8] x) => (y) { y = Neg(x) }")) as session:
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_ortvalue_output("y", y)
        y.data_ptr()
        with launches() as calls:
            counts = stand_in.counted(
                lambda: session.run_with_iobinding(binding), "cuMemcpyDtoDAsync", *WAITS
            )
        assert (counts, calls[0].total()) == ([0, 1, 0], 1)
        assert_same(y.numpy(), -x, tolerance=0)

        binding.bind_cpu_input("x", normal(6, 8))
        with pytest.raises(epkit.InvalidInput, match="shape"):
            session.run_with_iobinding(binding)
        assert_same(y.numpy(), -x, tolerance=0)
