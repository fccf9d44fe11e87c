"""Windows neither replaces nor deletes a file that is open or mapped. Wine is more lenient.

So these tests run on Linux, with Windows' part of the platform layer over calls that refuse both.
"""

import contextlib
import errno
import logging
import os
from pathlib import Path

import pytest

import epkit
import epkit.cache
import epkit_platform
from core.tests.cache.providers import affine, overwrite
from core.tests.cache.test_files_in_use import WIDTH, X, cache_entry, compiled_file, product
from core.tests.support import floats, model
from epkit._artifacts import cache_folder
from epkit_platform import _windows_rules
from tests.systems import not_on_windows

pytestmark = not_on_windows("it imitates Windows, and reads in /proc which files are in use")


def is_in_use(path):
    held = [line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            held.append(os.readlink(descriptor))
    return os.path.realpath(path) in held


def refusing(call):
    def strict(*paths, **keywords):
        if any(map(is_in_use, paths)):
            raise PermissionError(errno.EACCES, "Access is denied", paths[0])
        return call(*paths, **keywords)

    return strict


@pytest.fixture(autouse=True)
def _windows_locks(monkeypatch):
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    monkeypatch.setattr(_windows_rules, "absolute", os.fspath)
    for name in ("replace", "remove"):
        monkeypatch.setattr(epkit_platform, name, getattr(_windows_rules, name))


def result_of(session):
    return -session.run(None, X)[0][0, 0] / WIDTH


def test_a_compiled_file_in_use_is_kept_with_a_clear_error_until_its_session_closes(tmp_path):
    path, _ = compiled_file(tmp_path, 1)
    with epkit.InferenceSession(path) as session:
        with pytest.raises(epkit.WriteError, match=r"model\.epkit: it is in use.*close the sess"):
            epkit.compile(product(2), path)
        assert (result_of(session), list(tmp_path.iterdir())) == (1, [path])
    epkit.compile(product(2), path)
    assert result_of(epkit.InferenceSession(path)) == 2


def test_a_compiled_file_can_be_compiled_over_itself(tmp_path):
    path, _ = compiled_file(tmp_path, 3)
    with pytest.warns(epkit.CompileWarning, match="offers no bytes"):
        epkit.compile(path, path, providers=["reference"])
    with epkit.InferenceSession(path) as session:
        assert (result_of(session), session.last_run.providers) == (3, ("reference",))


def test_a_closed_session_holds_none_of_its_files(tmp_path):
    source, entry = cache_entry(tmp_path, 1)
    for given, file in ((source, entry), compiled_file(tmp_path, 1)):
        with epkit.InferenceSession(given, providers=["cpu"]) as session:
            assert (result_of(session), is_in_use(file)) == (1, True)
        assert not is_in_use(file)


def test_the_cache_trims_what_it_can_and_goes_on(tmp_path, monkeypatch, caplog):
    source, mapped = cache_entry(tmp_path, 1)
    _, idle = cache_entry(tmp_path, 2)
    monkeypatch.setattr(cache_folder, "MAX_ENTRIES", 1)
    with epkit.InferenceSession(source, providers=["cpu"]) as session:
        with caplog.at_level(logging.INFO, "epkit"):
            _, newest = cache_entry(tmp_path, 3)
        assert (mapped.exists(), idle.exists(), result_of(session)) == (True, False, 1)
    assert "stays in the cache for now: it is in use" in caplog.text
    assert "nothing is cached" not in caplog.text
    cache_entry(tmp_path, 4)
    assert (mapped.exists(), newest.exists()) == (False, False)


def test_clearing_removes_the_rest_and_names_the_entry_in_use(tmp_path):
    entries = [cache_entry(tmp_path, weight) for weight in range(1, 4)]
    source, mapped = entries[1]
    with epkit.InferenceSession(source, providers=["cpu"]):
        with pytest.raises(PermissionError, match=f"in use.*{mapped.name}"):
            epkit.cache.clear()
        assert list(epkit.cache.folder().iterdir()) == [mapped]


def test_a_damaged_entry_is_let_go_before_it_is_written_anew(chip):
    def start():
        with epkit.InferenceSession(model(affine()), providers=["chip"]) as session:
            assert session.run(None, {"x": floats(1)})[0] == 3

    chip.padding = 1 << 21
    start()
    for entry in epkit.cache.folder().iterdir():
        overwrite(entry, 100, b"?")
    start()
    start()
    assert (chip.compiles, chip.loads) == (2, 1)
