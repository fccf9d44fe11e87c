import dataclasses
import os
import random

import numpy as np
import onnx
import pytest

import epkit
import epkit.cache
from core.tests.cache.providers import LOOPED, Storing, affine, index_of, overwrite, resealed
from core.tests.support import Host, floats, model, registered
from epkit._artifacts import plan_cache

X = {"x": floats(1, 2)}


@pytest.fixture
def path(tmp_path):
    onnx.save(model(affine()), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def answer(source, providers=("chip",), options=None, **keywords):
    with epkit.InferenceSession(source, options, providers, **keywords) as session:
        return session.run(None, X)[0].tolist()


def plans():
    return [entry for entry in epkit.cache.entries() if entry.kind == "plan"]


def save_with_external_data(path, scale):
    proto = model(affine())
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(scale), "s"))
    path.with_name("weights").unlink(missing_ok=True)
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)


def test_a_second_start_plans_nothing_and_is_the_same_session(chip):
    data = model(LOOPED).SerializeToString()
    first = epkit.InferenceSession(data, providers=["chip"], strict=True)
    asked = chip.capabilities
    second = epkit.InferenceSession(data, providers=["chip"], strict=True)
    assert (chip.capabilities, chip.compiles, chip.loads) == (asked, 2, 2)
    assert second.placement == first.placement
    for ask in ("get_inputs", "get_outputs", "get_overridable_initializers", "get_modelmeta"):
        assert getattr(second, ask)() == getattr(first, ask)()

    feeds = X | {"trips": np.array(2)}
    y, words = second.run(None, feeds)
    assert (y.tolist(), words.tolist()) == ([8, 12], ["a", "b"])
    assert second.run(["y"], feeds | {"offset": floats(0)})[0].tolist() == [4, 8]
    assert second.run(["shifted"], feeds)[0].tolist() == [2, 3]


def test_the_key_is_the_contents_not_the_name_or_date(chip, path):
    assert answer(path) == answer(path.read_bytes()) == [3, 5]
    assert len(plans()) == 1
    before = path.stat()
    onnx.save(model(affine(scale=3)), path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert answer(path) == [4, 7]


@pytest.mark.parametrize("has_threads", [True, False])
def test_a_model_that_is_hashed_while_it_compiles_is_found_again(
    chip, path, has_threads, monkeypatch
):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    def answer_of_large_model(scale):
        proto = model(affine(scale=scale))
        proto.doc_string = "x" * (2 << 20)
        onnx.save(proto, path)
        return answer(path)

    if not has_threads:
        monkeypatch.setattr("threading.Thread.start", refuse)
    assert answer_of_large_model(2) == [3, 5]
    assert answer_of_large_model(3) == [4, 7]
    asked = chip.capabilities
    assert (answer_of_large_model(2), chip.capabilities) == ([3, 5], asked)


def test_external_data_is_part_of_the_contents(chip, path):
    save_with_external_data(path, 2)
    assert answer(path) == [3, 5]
    asked = chip.capabilities
    assert (answer(path), chip.capabilities) == ([3, 5], asked)
    save_with_external_data(path, 3)
    assert answer(path) == [4, 7]
    path.with_name("weights").unlink()
    with pytest.raises(epkit.ModelNotFound, match="weights"):
        answer(path)


def test_another_device_list_or_size_is_planned_anew(chip, path):
    answer(path)
    chip.device = dataclasses.replace(chip.device, identity="chip 2")
    answer(path)
    answer(path, [("chip", {"level": 1})])
    options = epkit.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    assert epkit.InferenceSession(path, options, ["chip"]).get_inputs()[0].shape == [2]
    assert (chip.compiles, chip.loads) == (4, 0)


def test_a_stored_fallback_is_still_a_warning_or_an_error(path):
    with registered(chip=Storing(ops=()), other=Storing()):
        for _ in range(2):
            with pytest.warns(epkit.FallbackWarning, match="'chip'"):
                answer(path, ["chip", "other"])
        assert len(plans()) == 1
        with pytest.raises(epkit.FallbackError, match="'chip'"):
            answer(path, ["chip", "other"], strict=True)


def test_no_plan_is_kept_that_a_provider_without_bytes_had_a_say_in(chip, path):
    with registered(host=Host(["Mul"])):
        assert answer(path, ["host", "chip"]) == [3, 5]
    assert not plans()


def test_a_session_from_the_cache_can_change_providers_after_its_file_is_gone(chip, path):
    answer(path)
    session = epkit.InferenceSession(path, providers=["chip"])
    path.unlink()
    epkit.cache.clear()
    session.set_providers(["reference"])
    assert session.run(None, X)[0].tolist() == [3, 5]


def test_a_device_that_fails_while_loading_fails_over(chip, path):
    answer(path, ["chip", "reference"])
    chip.load_error = epkit.DeviceError("busy")
    with pytest.warns(epkit.FallbackWarning, match="busy"):
        assert answer(path, ["chip", "reference"]) == [3, 5]


def test_a_large_model_gets_no_plan(chip, path, monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_MODEL_BYTES", path.stat().st_size - 1)
    answer(path)
    assert not plans()


def test_a_damaged_plan_is_rebuilt(chip, path):
    answer(path)
    entry = epkit.cache.folder() / f"{plans()[0].key}.entry"
    intact, chance = entry.read_bytes(), random.Random(2)
    for _ in range(30):
        at = chance.randrange(len(intact))
        overwrite(entry, at, bytes([intact[at] ^ 1]))
        assert answer(path) == [3, 5]
        # Only the padding between sections is not checked.
        assert entry.read_bytes() == intact or intact[at] == 0
        entry.write_bytes(intact)


@pytest.mark.parametrize("has_plan", [True, False])
def test_an_entry_that_is_passed_over_leaves_no_trace_in_the_session(chip, path, has_plan):
    answer(path)
    entry = epkit.cache.folder() / f"{plans()[0].key}.entry"
    index = index_of(entry.read_bytes())
    index["contents"]["interface"]["inputs"][0][0] = "renamed"
    if not has_plan:
        index["contents"]["plan"] = None
    entry.write_bytes(resealed(entry.read_bytes(), index))
    assert answer(path) == [3, 5]
