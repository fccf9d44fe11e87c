import contextlib
import copy
import dataclasses
import errno
import os
import random
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import epkit
from core.tests.cache.providers import LOOPED, Storing, affine, index_of, overwrite, resealed
from core.tests.cache.test_plan_cache import save_with_external_data
from core.tests.support import Host, floats, model, registered
from epkit._artifacts import container
from tests.systems import not_on_windows, only_on_windows

pytestmark = pytest.mark.filterwarnings("error::epkit.errors.CompileWarning")

X = {"x": floats(1, 2)}
LOOP_FEEDS = X | {"trips": np.array(2)}
VERSION_1 = Path(__file__).with_name("version_1.epkit")
"""`LOOPED`, compiled for `chip`. It must never be written again."""


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setenv("EPKIT_CACHE_SIZE", "0")
    return tmp_path / "model.epkit"


def answer(source, providers=None, options=None, feeds=X):
    with epkit.InferenceSession(source, options, providers) as session:
        return session.run(None, feeds)[0].tolist()


def test_a_compiled_file_opens_without_compiling(chip, out):
    placement = epkit.compile(model(LOOPED), out, providers=[("chip", {"level": 3})])
    asked = chip.capabilities
    for source in (out, out.read_bytes()):
        for providers in (None, ["chip"], [("chip", {"level": "3"}), "reference"]):
            session = epkit.InferenceSession(source, providers=providers)
            assert session.run(None, LOOP_FEEDS)[0].tolist() == [8, 12]
            assert session.placement == placement
            assert session.get_provider_options()["ChipExecutionProvider"] == {
                "level": "3",
                "clock": "0",
            }
    assert (chip.capabilities, chip.compiles) == (asked, 2)
    assert session.run(["shifted"], LOOP_FEEDS | {"offset": floats(5)})[0].tolist() == [6, 7]


def test_entries_on_strictness_and_threads_make_no_file_stale(chip, out):
    epkit.compile(model(affine()), out, providers=["chip"])
    options = epkit.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert (answer(out, options=options), chip.compiles) == ([3, 5], 1)


def test_opening_imports_no_onnx(chip, out):
    epkit.compile(model(LOOPED), out, providers=["chip"])
    script = f"""
import sys, epkit, numpy as np
from core.tests.cache.providers import Storing
epkit.register_provider("chip", Storing())
session = epkit.InferenceSession({str(out)!r})
print(session.run(None, dict(x=np.ones(1, "f"), trips=np.array(3)))[0], session.placement.counts)
print([name for name in sys.modules if name.startswith(("onnx", "google.protobuf"))])
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.splitlines() == ["[16.] {'chip': 2}", "[]"]


def test_version_1_still_opens(chip, out):
    assert answer(VERSION_1, feeds=LOOP_FEEDS) == [8, 12]
    assert (chip.capabilities, chip.loads) == (0, 2)
    with pytest.warns(epkit.CompileWarning):
        assert answer(VERSION_1, ["reference"], feeds=LOOP_FEEDS) == [8, 12]


def test_compiling_for_an_absent_device_with_fixed_shapes(out):
    provider = Storing(static_shapes=True)
    real = provider.device
    with registered(chip=provider):
        provider.device = dataclasses.replace(real, present=False)
        with pytest.warns(epkit.CompileWarning, match="fix the inputs' shapes"):
            epkit.compile(model(affine()), out, providers=["chip"])
        for shapes in ({"x": [2]}, {"n": 2}):
            epkit.compile(model(affine()), out, providers=["chip"], shapes=shapes, strict=True)
        with pytest.warns(epkit.FallbackWarning, match="not present"):  # noqa: SIM117
            with pytest.warns(epkit.CompileWarning):
                assert answer(out) == [3, 5]

        provider.device = real
        assert answer(out) == [3, 5]
        assert (provider.compiles, provider.loads) == (2, 1)
        with pytest.raises(epkit.InvalidInput):
            answer(out, feeds={"x": floats(1, 2, 3)})


@pytest.mark.parametrize("change", ["device", "options", "optimization", "dimensions", "refuses"])
def test_stale_bytes_are_compiled_again_with_one_warning(chip, out, change):
    epkit.compile(model(affine()), out, providers=["chip"])
    options, providers = epkit.SessionOptions(), None
    if change == "device":
        chip.device = dataclasses.replace(chip.device, identity="chip 2")
    elif change == "options":
        providers = [("chip", {"level": 1})]
    elif change == "optimization":
        options.graph_optimization_level = 0
    elif change == "dimensions":
        options.add_free_dimension_override_by_name("n", 2)
    else:
        chip.load_error = epkit.CompileError("too old")
    with pytest.warns(epkit.CompileWarning, match=f"{change}.*compiled again") as caught:
        assert answer(out, providers, options) == [3, 5]
    assert (len(caught), caught[0].filename, chip.compiles) == (1, __file__, 2)


def test_one_stale_provider_costs_the_others_nothing(out):
    first, second = Storing(["Mul"]), Storing(["Add"])
    with registered(first=first, second=second):
        epkit.compile(model(affine()), out, providers=["first", "second"])
        second.device = dataclasses.replace(second.device, identity="chip 2")
        with pytest.warns(epkit.CompileWarning, match="'second'"):
            assert answer(out) == [3, 5]
    assert (first.compiles, second.compiles) == (1, 2)


def test_a_provider_without_bytes_compiles_its_own_part_at_each_opening(chip, out):
    with registered(host=Host(["Mul"])):
        with pytest.warns(epkit.CompileWarning, match="'host' offers no bytes"):
            epkit.compile(model(affine()), out, providers=["host", "chip"])
        assert answer(out) == [3, 5]
        assert (chip.compiles, chip.loads) == (1, 1)
        chip.load_error = epkit.CompileError("too old")
        with pytest.warns(epkit.CompileWarning, match="too old"):
            assert answer(out) == [3, 5]


def test_the_file_holds_external_data_and_can_be_compiled_again(chip, out):
    source = out.with_name("model.onnx")
    save_with_external_data(source, 3)
    epkit.compile(source, out, providers=["chip"], shapes={"n": 2})
    source.unlink()
    source.with_name("weights").unlink()
    chip.device = dataclasses.replace(chip.device, identity="chip 2")
    epkit.compile(out, out)
    assert (answer(out), chip.loads) == ([4, 7], 1)
    assert epkit.InferenceSession(out).get_inputs()[0].shape == [2]


@only_on_windows
def test_windows_replaces_a_file_only_once_its_session_is_closed(chip, out):
    chip.padding = container.MAP_THRESHOLD
    epkit.compile(model(affine()), out, providers=["chip"])
    with epkit.InferenceSession(out) as session:
        with pytest.raises(epkit.WriteError, match="it is in use"):
            epkit.compile(model(affine(scale=3)), out, providers=["chip"])
        assert session.run(None, X)[0].tolist() == [3, 5]
    epkit.compile(model(affine(scale=3)), out, providers=["chip"])
    assert epkit.InferenceSession(out).run(None, X)[0].tolist() == [4, 7]


@not_on_windows("Windows neither replaces nor shortens a mapped file")
def test_overwriting_a_mapped_file_is_an_error_and_replacing_it_is_none(chip, out):
    chip.padding = container.MAP_THRESHOLD
    epkit.compile(model(affine()), out, providers=["chip"])
    replaced = epkit.InferenceSession(out)
    epkit.compile(model(affine(scale=3)), out, providers=["chip"])
    assert replaced.run(None, X)[0].tolist() == [3, 5]

    session = epkit.InferenceSession(out)
    os.utime(out, (0, 0))
    assert session.run(None, X)[0].tolist() == [4, 7]
    out.write_bytes(b"short")
    with pytest.raises(epkit.InvalidModel, match="was overwritten"):
        session.run(None, X)


def test_fallbacks_are_reported_when_compiling(chip, out):
    with pytest.raises(epkit.FallbackError, match="not installed"):
        epkit.compile(model(affine()), out, providers=["XExecutionProvider", "chip"], strict=True)
    assert not out.exists()
    with pytest.warns(epkit.FallbackWarning, match="not installed"):
        epkit.compile(model(affine()), out, providers=["XExecutionProvider", "chip"])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": [2]}, "no input or dimension 'y'"),
        ({"x": [2, 2]}, r"is \['n'\], not \[2, 2\]"),
        ({"n": [1, 2]}, "one size"),
        ({"n": -1}, "whole numbers"),
        ({"n": "2"}, "whole numbers"),
        ([2], "must be a dict"),
    ],
)
def test_bad_shapes(chip, out, shapes, message):
    with pytest.raises(epkit.InvalidOption, match=message):
        epkit.compile(model(affine()), out, providers=["chip"], shapes=shapes)


def test_a_failed_write_loses_nothing(chip, out, monkeypatch):
    source = out.with_name("model.onnx")
    onnx.save(model(affine()), source)
    for target in (source, out.parent, out / "below", "\0"):
        with pytest.raises(epkit.WriteError):
            epkit.compile(source, target, providers=["chip"])
    out.write_text("the old file")

    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(container.Writer, "finish", fail)
    with pytest.raises(epkit.WriteError, match="No space"):
        epkit.compile(source, out, providers=["chip"])
    assert out.read_text() == "the old file"
    assert sorted(out.parent.iterdir()) == [out, source]
    assert answer(source, ["chip"]) == [3, 5]


@pytest.mark.parametrize(
    ("offset", "data", "message"),
    [
        (8, b"\2", "format 2.0.*Upgrade epkit"),
        (64, b"?", "section 0 does not match its checksum"),
        (-2, b"?", "index does not match its checksum"),
        (-1, b"}}", "too long"),
    ],
)
def test_damage_is_named(chip, out, offset, data, message):
    epkit.compile(model(affine()), out, providers=["chip"])
    overwrite(out, offset, data)
    with pytest.raises(epkit.InvalidModel, match=f"model.epkit .*{message}"):
        answer(out)


def test_damaged_bytes_give_an_error_or_the_right_answer(chip, out):
    intact, chance, errors = VERSION_1.read_bytes(), random.Random(3), 0
    for trial in range(300):
        damaged, at = bytearray(intact), chance.randrange(64 if trial % 4 == 0 else len(intact))
        if trial % 3:
            damaged[at] ^= 1 << chance.randrange(8)
        else:
            del damaged[at : chance.choice([at + 1, len(intact)])]
        try:
            session = epkit.InferenceSession(bytes(damaged))
            assert session.run(["y", "shifted"], LOOP_FEEDS)[0].tolist() == [8, 12]
        except epkit.InvalidModel:
            errors += 1
    assert errors > 280


def places(item):
    keys = range(len(item)) if isinstance(item, list) else item if isinstance(item, dict) else ()
    for key in keys:
        yield item, key
        yield from places(item[key])


def test_an_index_with_a_good_checksum_and_any_contents_raises_only_our_errors(chip, out):
    intact, chance = VERSION_1.read_bytes(), random.Random(4)
    index = index_of(intact)
    junk = [None, -1, 7, 2**70, 0.5, float("nan"), True, "", "x", [], [[]], [0], {}, {"a": 1}]
    for _ in range(500):
        damaged = copy.deepcopy(index)
        parent, key = chance.choice(list(places(damaged)))
        if chance.random() < 0.2:
            del parent[key]
        else:
            parent[key] = chance.choice(junk)
        with contextlib.suppress(epkit.Error), warnings.catch_warnings(action="ignore"):
            epkit.InferenceSession(resealed(intact, damaged)).close()


def test_stored_inputs_must_be_those_of_the_source_model(chip, out):
    epkit.compile(model(affine()), out, providers=["chip"])
    index = index_of(out.read_bytes())
    index["contents"]["interface"]["inputs"][0][0] = "renamed"
    index["contents"]["plan"] = None
    with pytest.raises(epkit.InvalidModel, match="not those of the model"):
        answer(resealed(out.read_bytes(), index))
