import concurrent.futures
import dataclasses
import errno
import os
import random
import stat
import subprocess
import sys

import pytest

import epkit
import epkit.cache
from core.tests.cache.providers import Program, Storing, affine, overwrite
from core.tests.support import floats, model, registered
from epkit._artifacts import cache_folder, container
from tests.systems import needs_modes, only_on_windows


def answer(text=None, providers=("chip",), options=None, x=(1, 2)):
    with epkit.InferenceSession(model(text or affine()), options, providers) as session:
        return session.run(None, {"x": floats(*x)})[0].tolist()


def only_entry():
    (path,) = epkit.cache.folder().iterdir()
    return path


def test_a_second_session_loads_what_the_first_compiled(chip):
    assert answer() == answer() == [3, 5]
    assert (chip.compiles, chip.loads) == (1, 1)
    (entry,) = epkit.cache.entries()
    assert (entry.kind, entry.providers, entry.subject) == ("partition", ("chip",), "affine")


def test_a_plan_is_cached_without_serializing_what_was_loaded(chip, monkeypatch, caplog):
    answer()  # A ModelProto gets no entry for its plan.
    monkeypatch.setattr(Program, "serialize", lambda self: 1 / 0)
    for _ in range(2):
        session = epkit.InferenceSession(model(affine()).SerializeToString(), providers=["chip"])
        assert session.run(None, {"x": floats(1, 2)})[0].tolist() == [3, 5]
    assert (chip.compiles, chip.capabilities, chip.loads) == (1, 2, 2)
    assert caplog.messages == []


def test_a_partition_that_leaves_the_cache_meanwhile_costs_only_the_plans_entry(
    chip, monkeypatch, caplog
):
    answer()
    monkeypatch.setattr(
        cache_folder.CacheFolder, "mark_used", lambda self, key: epkit.cache.clear()
    )
    session = epkit.InferenceSession(model(affine()).SerializeToString(), providers=["chip"])
    assert session.run(None, {"x": floats(1, 2)})[0].tolist() == [3, 5]
    assert "has left the cache" in caplog.text
    assert list(epkit.cache.folder().iterdir()) == []


def test_the_key_covers_graph_weights_shapes_options_and_device(chip):
    assert answer() == [3, 5]
    assert answer(affine(op="Mul")) == [2, 4]
    assert answer(affine(scale=3)) == [4, 7]
    answer(affine(shape=2))
    answer(providers=[("chip", {"level": 1})])
    answer(options=epkit.SessionOptions(graph_optimization_level=0))
    configured = epkit.SessionOptions()
    configured.add_session_config_entry("chip.mode", "fast")
    answer(options=configured)
    chip.device = dataclasses.replace(chip.device, identity="chip 1, library 1.1")
    answer()
    assert (chip.compiles, chip.loads) == (8, 0)
    answer(options=epkit.SessionOptions(intra_op_num_threads=1))
    assert chip.loads == 1


def test_each_shape_of_a_static_provider_has_an_entry():
    provider = Storing(static_shapes=True)
    with registered(chip=provider):
        for x in [(1,), (1, 2), (1,), (1, 2)]:
            assert answer(x=x) == [3, 5][: len(x)]
    assert (provider.compiles, provider.loads) == (2, 2)


def test_editing_or_upgrading_a_provider_makes_its_entries_stale(tmp_path):
    metadata = tmp_path / "edited-1.dist-info"
    metadata.mkdir()
    (metadata / "entry_points.txt").write_text("[epkit.providers]\nedited = edited:plugin\n")
    source = "from core.tests.cache import providers as p\nclass P(p.Storing): ...\nplugin = P()\n"
    script = (
        "import edited, epkit; from core.tests.cache.providers import affine\n"
        "from core.tests.support import model\n"
        "epkit.InferenceSession(model(affine()), providers=['edited']); print(edited.plugin.loads)"
    )

    def loads(version):
        (metadata / "METADATA").write_text(f"Name: edited\nVersion: {version}\n")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
        return int(subprocess.check_output([sys.executable, "-c", script], env=environment))

    (tmp_path / "edited.py").write_text(source)
    assert [loads(1), loads(1), loads(2)] == [0, 1, 0]
    (tmp_path / "edited.py").write_text(source + "# Edited.\n")
    assert loads(2) == 0


def test_a_damaged_entry_is_rebuilt(chip):
    answer()
    path = only_entry()
    intact = path.read_bytes()
    chance = random.Random(1)
    for trial in range(60):
        at = chance.randrange(len(intact))
        if trial % 3:
            overwrite(path, at, bytes([intact[at] ^ (1 << chance.randrange(8))]))
        else:
            os.truncate(path, at)
        assert answer() == [3, 5]
        assert path.read_bytes() == intact
    assert (chip.compiles, chip.loads) == (61, 0)


@pytest.mark.parametrize("error", [epkit.CompileError("too old"), KeyError("a bug")])
def test_bytes_that_the_provider_refuses_are_rebuilt(chip, error):
    answer()
    chip.load_error = error
    assert answer() == [3, 5]
    assert chip.compiles == 2


def test_a_failing_serialize_costs_only_the_caching(chip, monkeypatch, caplog):
    monkeypatch.setattr(Program, "serialize", lambda self: "not bytes")
    assert answer() == [3, 5]
    assert not epkit.cache.entries()
    assert "not cached" in caplog.text


@needs_modes
def test_only_the_owner_can_reach_the_entries(chip):
    epkit.cache.folder().mkdir(mode=0o755, parents=True)
    answer()
    assert stat.S_IMODE(epkit.cache.folder().stat().st_mode) == 0o700
    assert stat.S_IMODE(only_entry().stat().st_mode) == 0o600
    only_entry().chmod(0o666)
    answer()
    assert (chip.compiles, chip.loads) == (2, 0)


@needs_modes
def test_another_users_folder_is_neither_read_nor_written(chip, monkeypatch):
    answer()
    before = only_entry().stat().st_ino
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    answer()
    assert (chip.loads, only_entry().stat().st_ino) == (0, before)


@only_on_windows
def test_an_entry_that_others_may_write_is_not_read_on_windows(chip):
    import ntsecuritycon
    import win32security

    answer()
    part = win32security.DACL_SECURITY_INFORMATION
    security = win32security.GetFileSecurity(str(only_entry()), part)
    entries = security.GetSecurityDescriptorDacl()
    everyone = win32security.CreateWellKnownSid(win32security.WinWorldSid)
    entries.AddAccessAllowedAce(win32security.ACL_REVISION, ntsecuritycon.FILE_ALL_ACCESS, everyone)
    security.SetSecurityDescriptorDacl(True, entries, False)
    win32security.SetFileSecurity(str(only_entry()), part, security)
    answer()
    assert (chip.compiles, chip.loads) == (2, 0)


def test_a_folder_that_cannot_be_made_costs_only_the_caching(chip, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EPKIT_CACHE_DIR", str(tmp_path / "file"))
    assert answer() == answer() == [3, 5]
    assert epkit.cache.entries() == epkit.cache.clear() == []


def test_a_full_disk_leaves_nothing_behind(chip, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(container.Writer, "finish", fail)
    assert answer() == [3, 5]
    assert not list(epkit.cache.folder().iterdir())


def test_the_least_recently_used_entry_goes_first(chip, monkeypatch):
    chip.padding = 10_000
    monkeypatch.setenv("EPKIT_CACHE_SIZE", "25K")
    for scale in (2, 3, 2, 4):
        answer(affine(scale))
    assert len(epkit.cache.entries()) == 2
    answer(affine(2))
    assert (chip.compiles, chip.loads) == (3, 2)
    chip.padding = 30_000
    answer(affine(5))
    assert len(epkit.cache.entries()) == 2


def test_the_number_of_entries_is_bounded_and_abandoned_writes_go(chip, monkeypatch):
    monkeypatch.setattr(cache_folder, "MAX_ENTRIES", 2)
    answer()
    abandoned = epkit.cache.folder() / ".0123456789abcdef.partial"
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    for scale in (3, 4):
        answer(affine(scale))
    assert len(list(epkit.cache.folder().iterdir())) == 2


def test_the_cache_can_be_turned_off(chip, cache_dir, monkeypatch):
    answer(options=epkit.SessionOptions(enable_compile_cache=False))
    monkeypatch.setenv("EPKIT_CACHE_SIZE", "0")
    answer()
    assert not cache_dir.exists()
    monkeypatch.setenv("EPKIT_CACHE_SIZE", "plenty")
    with pytest.raises(epkit.InvalidOption, match="EPKIT_CACHE_SIZE must be a size"):
        answer()


def test_writers_readers_and_clearing_do_not_disturb_each_other(chip):
    chip.padding = container.MAP_THRESHOLD

    def work(number):
        if number % 7 == 6:
            epkit.cache.clear()
        return answer()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(40))) == [[3, 5]] * 40


def test_clearing_spares_other_files(chip):
    answer()
    (epkit.cache.folder() / "notes.txt").touch()
    assert len(epkit.cache.clear()) == 1
    assert only_entry().name == "notes.txt"
