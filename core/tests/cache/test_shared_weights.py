"""Specialisations share their weights, in memory and in the compile cache."""

import concurrent.futures
import gc
import json
import os
import random
import weakref

import numpy as np
import onnx
import pytest

import epkit
import epkit.cache
from core.tests.cache.providers import Storing, index_of, overwrite, resealed
from core.tests.support import Host, model, registered
from epkit import sdk
from epkit._plugins.provider import Provider
from epkit_graph.support.sharing import once_per_weight

WIDTH = 20_000
WEIGHT_BYTES = 4 * WIDTH


class OnChip:
    def __init__(self, array):
        self.array = array.copy()


class Sum:
    """Adds weights to its input. They are all that it stores, after a header for its shape."""

    def __init__(self, shape, weights):
        self.shape, self.weights = tuple(shape), weights

    def __call__(self, inputs, context):
        assert inputs[0].shape == self.shape
        return [inputs[0] + sum(each.array for each in self.weights)]

    def serialize(self):
        return [json.dumps(self.shape).ljust(64).encode(), *(each.array for each in self.weights)]


class Uploading(Storing):
    def __init__(self):
        super().__init__(["Add", "Neg"], static_shapes=True)
        self.uploads = 0
        self.on_chip = weakref.WeakSet()

    @once_per_weight
    def upload(self, array):
        self.uploads += 1
        self.on_chip.add(weight := OnChip(array))
        return weight

    @sdk.hookimpl
    def epkit_compile(self, partition):
        self.compiles += 1
        weights = [self.upload(node.inputs[1].constant) for node in partition.nodes]
        return Sum(partition.inputs[0].shape, weights)

    @sdk.hookimpl
    def epkit_load(self, data):
        assert data.readonly
        assert np.frombuffer(data, np.uint8).ctypes.data % 64 == 0
        self.loads += 1
        rows = np.frombuffer(data[64:], np.float32).reshape(-1, WIDTH)
        return Sum(json.loads(bytes(data[:64])), list(map(self.upload, rows)))


@pytest.fixture
def npu():
    provider = Uploading()
    with registered(npu=provider):
        yield provider


def weighted(body="t = Add(x, a) y = Add(t, b)", a=1, b=2):
    proto = model(f"g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{ {body} }}")
    for name, step in (("a", a), ("b", b)):
        weight = np.arange(WIDTH, dtype=np.float32) * step
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return proto


def check(session, rows, step=3):
    x = np.ones((rows, WIDTH), np.float32)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], x + np.arange(WIDTH) * step)


def run_anew(*lengths, a=1, b=2):
    with epkit.InferenceSession(weighted(a=a, b=b), providers=["npu"], strict=True) as session:
        for rows in lengths:
            check(session, rows, a + b)


def files_of(kind):
    entries = (each for each in epkit.cache.entries() if each.kind == kind)
    return [epkit.cache.folder() / f"{each.key}.entry" for each in entries]


def test_compiled_and_loaded_plans_use_one_upload_of_each_weight(npu):
    run_anew(1, 2)
    gc.collect()
    assert (npu.uploads, len(npu.on_chip)) == (2, 0)
    run_anew(2, 3, 1)
    assert (npu.compiles, npu.loads, npu.uploads) == (3, 2, 4)


def test_weights_outlive_the_eviction_of_the_only_plan(npu):
    options = epkit.SessionOptions(max_specializations=1, enable_compile_cache=False)
    session = epkit.InferenceSession(weighted(), options, ["npu"])
    for rows in (1, 2, 3):
        check(session, rows)
    assert (npu.compiles, npu.uploads) == (3, 2)


def test_weights_that_each_specialisation_folds_are_shared_even_without_help():
    keeping = Host(static_shapes=True)
    options = epkit.SessionOptions(graph_optimization_level=0)
    with registered(npu=keeping):
        session = epkit.InferenceSession(weighted("w = Add(a, b) y = Add(x, w)"), options, ["npu"])
        check(session, 1)
        check(session, 2)
    first, second = (each.nodes[0].inputs[1].constant for each in keeping.compiled)
    assert first.shape == (WIDTH,)
    assert np.shares_memory(first, second)


def test_each_weight_is_on_disk_once_and_the_listing_adds_up(npu):
    run_anew(1, 2, 3)
    run_anew(1, b=5)  # Another model, with one weight in common.
    entries = epkit.cache.entries()
    weights = sorted(each.size // WEIGHT_BYTES for each in entries if each.kind == "weights")
    assert weights == [1, 2]
    assert [each.size < 1000 for each in entries if each.kind == "partition"] == [True] * 4
    assert {(each.providers, each.subject) for each in entries} == {(("npu",), "g")}
    on_disk = sum(path.stat().st_size for path in epkit.cache.folder().iterdir())
    assert sum(each.size for each in epkit.cache.clear()) == on_disk
    assert not list(epkit.cache.folder().iterdir())


def test_a_weight_that_a_partition_has_twice_is_stored_once(npu):
    run_anew(1, b=1)
    run_anew(1, b=1)
    assert npu.loads == 1
    assert [path.stat().st_size // WEIGHT_BYTES for path in files_of("weights")] == [1]


def test_lost_or_damaged_weights_cost_one_compile_and_serve_the_other_shapes_again(npu):
    chance = random.Random(2)
    for trial in range(12):
        epkit.cache.clear()
        run_anew(1, 2)
        (path,) = files_of("weights")
        at = chance.randrange(path.stat().st_size)
        if trial % 3 == 0:
            path.unlink()
        elif trial % 3 == 1:
            os.truncate(path, at)
        else:
            overwrite(path, at, bytes([path.read_bytes()[at] ^ 1]))
        npu.compiles = npu.loads = 0
        run_anew(1, 2, 1)
        assert (npu.compiles, npu.loads) == (1, 1)


@pytest.mark.parametrize(
    "layout", [None, 3, [[1]], [[-5, None]], [[2**62, None]], [[64, None], [7, []]], [[99, None]]]
)
def test_a_senseless_list_of_pieces_is_damage(npu, layout):
    run_anew(1)
    (path,) = files_of("partition")
    index = index_of(path.read_bytes())
    index["contents"]["pieces"] = layout
    path.write_bytes(resealed(path.read_bytes(), index))
    run_anew(1)
    assert (npu.compiles, npu.loads) == (2, 0)


def test_weights_in_use_outlast_older_ones(npu, monkeypatch):
    monkeypatch.setenv("EPKIT_CACHE_SIZE", str(5 * WEIGHT_BYTES))
    run_anew(1, a=1, b=2)
    run_anew(1, a=3, b=4)
    run_anew(2, a=1, b=2)
    run_anew(1, a=5, b=6)
    assert sum(each.size for each in epkit.cache.entries()) <= 5 * WEIGHT_BYTES
    run_anew(2, a=1, b=2)
    assert (npu.compiles, npu.loads) == (4, 1)


def test_nothing_is_stored_if_the_weights_do_not_fit(npu, monkeypatch):
    monkeypatch.setenv("EPKIT_CACHE_SIZE", str(WEIGHT_BYTES))
    run_anew(1)
    assert not list(epkit.cache.folder().iterdir())


def test_writers_readers_and_clearing_do_not_disturb_each_other(npu):
    def work(number):
        if number % 7 == 6:
            epkit.cache.clear()
        run_anew(1 + number % 3, b=2 + number % 2)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(40)))
    assert npu.loads


def test_weights_are_found_within_one_opaque_binary(npu, monkeypatch):
    """Another shape moves them, and changes some bytes in their midst."""
    weights, loaded = np.random.default_rng(0).bytes(4 << 20), []

    def binary(rows):
        return bytes(8 * rows) + weights[: 1 << 20] + bytes([rows] * 24) + weights[1 << 20 :]

    def load(provider, data):
        loaded.append(bytes(data))
        raise sdk.CompileError("seen enough")

    monkeypatch.setattr(Sum, "serialize", lambda self: binary(self.shape[0]))
    monkeypatch.setattr(Provider, "load", load)
    run_anew(1, 2, 3, 4)
    run_anew(1, 2, 3, 4)
    assert loaded == [binary(rows) for rows in (1, 2, 3, 4)]
    assert sum(each.size for each in epkit.cache.entries()) < 1.25 * len(weights)


def test_a_partition_of_fixed_shapes_stays_in_one_piece(npu):
    options = epkit.SessionOptions()
    options.add_free_dimension_override_by_name("N", 2)
    check(epkit.InferenceSession(weighted(), options, ["npu"]), 2)
    assert [each.kind for each in epkit.cache.entries()] == ["partition"]


def test_once_per_weight_tells_apart_types_shapes_contents_and_arguments():
    prepare = once_per_weight(lambda array, scale=1: OnChip(array))
    zeros = np.zeros((2, 3), np.float32)
    calls = [(zeros,), (zeros.T,), (zeros.view(np.int32),), (-zeros,), (zeros, 2), (zeros, 2.0)]
    calls += [(np.array(["a", "b"], object),), (np.array(["a", "c"], object),), (zeros[:0],)]
    results = [prepare(*arguments) for arguments in calls]
    assert len(set(results)) == len(calls)
    assert [prepare(array.copy(), *rest) for array, *rest in calls] == results
    assert prepare(zeros, scale=2) is not prepare(zeros, scale=3)
    with pytest.raises(TypeError, match="cannot refer weakly to a tuple"):
        once_per_weight(lambda array: (array,))(zeros)
