"""A provider's cache key follows every module that it imports, and nothing else."""

import importlib
import os
import sys
import time
import types

import pytest

import epkit
from core.tests.cache.providers import Storing, affine
from core.tests.support import model, registered
from epkit._artifacts import keys

FILES = {
    "chip_main.py": """
        import os, chip_second as second
        from chip_constants import SCALE
        if SCALE: from chip_spaced.inner import \\
            VALUE
        from core.tests.cache.providers import Storing
        class Chip(Storing):
            def later(self):
                import chip_helpers.kernels
                __import__("chip_by_name")
        """,
    "chip_second.py": "import chip_third, chip_second",
    "chip_third.py": "",
    "chip_constants.py": "SCALE = 2",
    "chip_spaced/inner.py": "VALUE = 1",
    "chip_helpers/__init__.py": "",
    "chip_helpers/kernels.py": "from .deep import loops",
    "chip_helpers/deep/loops.py": "import chip_beyond",
    "chip_beyond.py": "",
    "chip_by_name.py": "",
    "chip_given.py": "def negate(x): return -x",
}
UNRELATED = {"chip_other.py": "", "chip_helpers/log.txt": ""}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file as if before this process started, each time a second later."""
    seconds = iter(range(10**9, 2 * 10**9))

    def write(name, text):
        (path := tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace("\n        ", "\n"))
        os.utime(path, (second := next(seconds), second))
        return path

    for name, text in (FILES | UNRELATED).items():
        write(name, text)
    monkeypatch.syspath_prepend(tmp_path / "code")
    yield write
    for name in [name for name in sys.modules if name.startswith("chip_")]:
        del sys.modules[name]


def new_chip():
    chip = importlib.import_module("chip_main").Chip()
    chip.kernels = {"Neg": importlib.import_module("chip_given").negate}
    return chip


def is_cached(chip):
    with registered(chip=chip):
        epkit.InferenceSession(model(affine()), providers=["chip"]).close()
    return chip.loads > 0


def test_editing_any_imported_module_makes_entries_stale(write):
    assert not is_cached(new_chip())
    for name, text in FILES.items():
        assert is_cached(new_chip())
        write(name, text)
        assert not is_cached(new_chip()), name


def test_other_files_and_what_the_program_imported_do_not_count(write):
    assert not is_cached(new_chip())
    for name, text in UNRELATED.items():
        write(name, text + "# Edited.")
    for name in ("chip_other", "chip_helpers.kernels", "chip_by_name"):
        importlib.import_module(name)
    assert is_cached(new_chip())


def test_code_that_may_have_changed_since_its_import_is_not_served_again(write):
    chip = new_chip()
    os.utime(write("chip_constants.py", "SCALE = 3"), ns=(now := time.time_ns(), now))
    assert not is_cached(chip)
    assert not is_cached(new_chip())


def test_a_provider_without_a_file_shares_no_entries():
    cell = types.ModuleType("cell")
    assert keys._stamp_of_code(cell) != keys._stamp_of_code(cell)
    assert keys._stamp_of_code(Storing()) == keys._stamp_of_code(Storing())
