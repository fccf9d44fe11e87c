"""Options that compiled bytes do not depend on."""

import dataclasses

import onnx
import pytest

import epkit
from core.tests.cache import providers
from core.tests.cache.providers import Storing, affine
from core.tests.support import floats, model, registered

pytestmark = pytest.mark.filterwarnings("error::epkit.errors.CompileWarning")


def options_in_force(source, **options):
    with epkit.InferenceSession(source, providers=[("chip", options)]) as session:
        assert session.run(None, {"x": floats(1, 2)})[0].tolist() == [3, 5]
        return session.get_provider_options()["ChipExecutionProvider"]


def test_they_are_laid_over_a_compiled_files_options(chip, tmp_path, monkeypatch):
    monkeypatch.setenv("EPKIT_CACHE_SIZE", "0")
    path = tmp_path / "model.epkit"
    epkit.compile(model(affine()), path, providers=[("chip", {"level": 3, "speed": 1})])
    assert options_in_force(path) == {"level": "3", "clock": "1"}
    assert options_in_force(path, clock=2) == {"level": "3", "clock": "2"}
    assert options_in_force(path, level=3) == {"level": "3", "clock": "0"}
    assert chip.compiles == 1
    with pytest.warns(epkit.CompileWarning, match="level"):
        options_in_force(path, level=4)


def test_they_find_the_same_plan_in_the_cache(chip, tmp_path):
    onnx.save(model(affine()), path := tmp_path / "model.onnx")
    options_in_force(path)
    asked = chip.capabilities
    assert options_in_force(path, speed=5)["clock"] == "5"
    assert (chip.capabilities, chip.compiles) == (asked, 1)
    options_in_force(path, level=1)
    assert chip.compiles == 2


def test_a_file_outlives_an_option_that_is_new_or_has_become_a_run_time_one(tmp_path, monkeypatch):
    monkeypatch.setenv("EPKIT_CACHE_SIZE", "0")
    path = tmp_path / "model.epkit"
    with monkeypatch.context() as patch:
        patch.setattr(providers, "Options", dataclasses.make_dataclass("Old", [("clock", int, 0)]))
        with registered(chip=Storing()):
            epkit.compile(model(affine()), path, providers=[("chip", {"clock": 7})])
    with registered(chip=(chip := Storing())):
        assert options_in_force(path, clock=1) == {"level": "0", "clock": "1"}
    assert chip.compiles == 0
