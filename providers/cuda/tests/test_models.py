"""Whole models run as one partition, agree with the CPU provider, and launch and copy little."""

import functools
import logging

import cuda_decoders
import cuda_models
import numpy as np
import pytest
from cpu_testing import cpu_session
from cuda_testing import FLOATS, cuda_session, launched_blocks, launches
from ml_dtypes import bfloat16

import epkit
from benchmarks import feeds as generators
from benchmarks.agreement import relative_error
from benchmarks.catalog import MODELS
from benchmarks.prepare import prepare

TOLERANCES = {np.float32: 1e-5, np.float16: 5e-3, bfloat16: 4e-2}

pytestmark = pytest.mark.usefixtures("small_gpu")
floats = pytest.mark.parametrize("dtype", FLOATS)
minilm = pytest.mark.skipif(
    not MODELS["minilm"].path.exists(), reason="MiniLM is a download: `make test-cuda` makes it"
)


def run_as_one_partition(session, feeds):
    with launches() as calls:
        outputs = session.run(None, feeds)
    assert session.last_run.providers == ("cuda",)
    (kernels,) = calls
    return outputs, kernels


def error_of(outputs, expected):
    return relative_error([each.astype(np.float32) for each in outputs], expected)


def assert_only_feeds_and_outputs_move(stand_in, session, feeds):
    outputs = session.run(None, feeds)
    uploaded, downloaded, within, waits = stand_in.counted(
        lambda: session.run(None, feeds),
        *("bytes uploaded", "bytes downloaded", "cuMemcpyDtoDAsync", "cuStreamSynchronize"),
    )
    assert uploaded == sum(each.nbytes for each in feeds.values())
    assert downloaded == sum(each.nbytes for each in outputs)
    assert within == 0
    assert waits <= len(feeds) + len(outputs) + 2


@floats
def test_resnet(dtype):
    expected = cpu_session(cuda_models.resnet(np.float32)).run(None, cuda_models.images(np.float32))
    with cuda_session(cuda_models.resnet(dtype)) as session:
        outputs, kernels = run_as_one_partition(session, cuda_models.images(dtype))
    assert error_of(outputs, expected) <= TOLERANCES[dtype]
    del kernels["add_slices"]  # How many layers are sliced depends on the type.
    # One launch for each layer, and four copies that unfold the image for the stem.
    assert kernels == {"gemm": 5, "convolution": 3, "pool": 1, "reduce": 1, "gemv": 1, "copy": 4}


@floats
def test_decoder_with_its_cache_on_the_device(dtype):
    oracle = cpu_session(cuda_models.decoder(np.float32))
    oracle_feeds, feeds = cuda_models.prompt(np.float32), cuda_models.prompt(dtype)
    feeds = {name: epkit.OrtValue.ortvalue_from_numpy(each, "cuda") for name, each in feeds.items()}
    names = [f"past{name}" for name in cuda_models.cache_names()]
    with cuda_session(cuda_models.decoder(dtype)) as session:
        for _ in range(4):
            expected = oracle.run(None, oracle_feeds)
            with launches() as calls:
                outputs = session.run_with_ort_values(None, feeds)
            assert error_of([each.numpy() for each in outputs], expected) <= TOLERANCES[dtype]
            assert {each.device_name() for each in outputs} == {"cuda"}
            (kernels,) = calls
            assert kernels.total() <= 5 + 13 * cuda_models.LAYERS
            assert "softmax" not in kernels

            token = expected[0][:, -1:].argmax(axis=2)
            oracle_feeds = {"tokens": token, **dict(zip(names, expected[1:], strict=True))}
            feeds = dict(zip(names, outputs[1:], strict=True))
            feeds["tokens"] = epkit.OrtValue.ortvalue_from_numpy(token, "cuda")
    assert "gemm" not in kernels


@floats
def test_an_encoder_that_onnxruntime_has_optimised(dtype):
    oracle = cpu_session(cuda_models.optimised_encoder(np.float32))
    with cuda_session(cuda_models.optimised_encoder(dtype)) as session:
        for batch, length in ((2, 5), (2, 7), (3, 6), (2, 9)):
            feeds = cuda_models.sentences(batch, length)
            outputs, kernels = run_as_one_partition(session, feeds)
            assert error_of(outputs, oracle.run(None, feeds)) <= TOLERANCES[dtype]
            # Three casts, the embedding and its norm, and the mask's lengths and bias.
            assert kernels.total() == 7 + 7 * cuda_models.LAYERS


@pytest.mark.parametrize("is_quantized", [False, True], ids=["fp32", "int4"])
def test_a_decoder_from_the_builder(is_quantized):
    model = cuda_decoders.llama(2)
    model = cuda_models.in_4_bits(model) if is_quantized else model
    suffix = "_low_bit" if is_quantized else ""
    with cuda_session(model) as session:
        decoder = cuda_decoders.GrowingCache(session, 2)
        oracle = cuda_decoders.GrowingCache(cpu_session(model), 2, device="cpu")
        for count, product in ((9, "gemm"), (1, "gemv"), (1, "gemv")):
            tokens = np.arange(count)[None] * 7 + count
            with launches() as calls:
                logits = decoder.feed(tokens)
            assert error_of([logits], [oracle.feed(tokens)]) <= TOLERANCES[np.float32]
            (kernels,) = calls
            assert kernels[product + suffix] == 4 * 2 + 1  # The gate's product is joined.
            assert kernels["elementwise"] == 4 + 3 * 2


def test_slices_and_masks_need_no_trace_for_each_length(stand_in, plan_for, caplog):
    stand_in.skip_kernels()
    plan_for(132)

    def traces(run, feeds):
        caplog.clear()
        for each in feeds:
            run(each)
        return sum(message.startswith("tracing") for message in caplog.messages)

    caplog.set_level(logging.INFO, "epkit.provider.cuda")
    sentences = [cuda_models.sentences(1, length) for length in range(9, 64)]
    with cuda_session(cuda_models.optimised_encoder(np.float32)) as session:
        encode = functools.partial(session.run, None)
        traces(encode, sentences[:8])
        assert traces(encode, sentences[8:]) == 0
    token = np.ones((1, 1), np.int64)
    with cuda_session(cuda_models.in_4_bits(cuda_decoders.llama(1))) as session:
        decode = cuda_decoders.GrowingCache(session, 1).feed
        traces(decode, [token.repeat(1000, 1), token, token])
        assert traces(decode, [token] * 60) == 1  # At 1,024 keys, the slices double.


def test_small_models_copy_only_feeds_and_outputs(stand_in):
    with cuda_session(cuda_models.resnet(np.float16)) as session:
        assert_only_feeds_and_outputs_move(stand_in, session, cuda_models.images(np.float16))
    with cuda_session(cuda_models.decoder(np.float16)) as session:
        assert_only_feeds_and_outputs_move(stand_in, session, cuda_models.prompt(np.float16))


def test_weights_are_uploaded_once_for_all_shapes(stand_in):
    with cuda_session(cuda_models.decoder(np.float32)) as session:
        session.run(None, cuda_models.prompt(np.float32, length=2))
        feeds = cuda_models.prompt(np.float32, length=12)
        (uploaded,) = stand_in.counted(lambda: session.run(None, feeds), "bytes uploaded")
    assert uploaded == feeds["tokens"].nbytes


def test_without_optimisation_nothing_is_fused():
    model, feeds = cuda_models.decoder(np.float32), cuda_models.prompt(np.float32, length=3)
    with cuda_session(model, optimize=False) as session:
        outputs, kernels = run_as_one_partition(session, feeds)
    assert error_of(outputs, cpu_session(model).run(None, feeds)) <= TOLERANCES[np.float32]
    assert kernels["softmax"] == cuda_models.LAYERS


@pytest.mark.skipif(not MODELS["resnet50"].path.exists(), reason="`make models` makes ResNet-50")
def test_one_image_of_resnet50_fills_an_h100(stand_in, plan_for):
    stand_in.skip_kernels()
    plan_for(132)
    with cuda_session(MODELS["resnet50"].path) as session, session.profile() as profile:
        session.run(None, MODELS["resnet50"].feeds(1))
    tiled = [count for name, count in launched_blocks(profile) if name in ("gemm", "convolution")]
    assert (len(tiled), sum(count < 132 for count in tiled)) == (53, 1)


@minilm
def test_minilm():
    path, feeds = prepare(MODELS["minilm"]), generators.sentences(1, 8)
    with cuda_session(path) as session:
        outputs, kernels = run_as_one_partition(session, feeds)
    assert error_of(outputs, cpu_session(path).run(None, feeds)) <= TOLERANCES[np.float32]
    assert kernels.total() <= 4 + 7 * 6


@minilm
def test_minilm_copies_only_feeds_and_outputs(stand_in):
    with cuda_session(prepare(MODELS["minilm"])) as session:
        assert_only_feeds_and_outputs_move(stand_in, session, generators.sentences(1, 1))
