"""Damaged compiled files and cache entries.

Plain damage must never change an answer. An index that is changed and then given a good checksum
is as trusted as code, so it is only opened: that reaches the parsers behind the checksums.
"""

import json
import os

import numpy as np

import epkit
import epkit.cache
import epkit_cpu
from core.tests.cache.providers import index_of, resealed
from epkit._artifacts import container
from epkit._plugins.plugin import guard
from epkit_cpu import _saving
from tests.fuzz.parsers import corpus
from tests.fuzz.parsers.models import describe
from tests.fuzz.parsers.mutations import damage_bytes, damage_json


def _with_damaged_index(rng, data):
    return resealed(data, damage_json(rng, index_of(data)))


def _answer(model, feeds):
    with epkit.InferenceSession(model, providers=["cpu"]) as session:
        return session.run(None, feeds)


def _compiled(folder):
    for sample in corpus.samples():
        epkit.compile(sample.model, folder / "intact.epkit", providers=["cpu"])
        yield sample, (folder / "intact.epkit").read_bytes()


def compiled_files(folder):
    """An error, or else the right answer, also from the source model that the file holds."""
    files = [(each, data, _answer(data, each.feeds)) for each, data in _compiled(folder)]

    def trial(rng):
        sample, data, expected = rng.choice(files)
        is_sealed = rng.random() < 0.7
        given = _with_damaged_index(rng, data) if is_sealed else damage_bytes(rng, data)
        if rng.random() < 0.5:
            (folder / "model.epkit").write_bytes(given)
            given = folder / "model.epkit"
        with epkit.InferenceSession(given) as session:
            describe(session)
            if not is_sealed:
                np.testing.assert_equal(session.run(None, sample.feeds), expected)
            if rng.random() < 0.3:
                session.set_providers(["reference", "cpu"])

    return trial


def cache_entries(folder):
    """Not even an error: a damaged entry is passed over. "Refused" counts those."""
    os.environ["EPKIT_CACHE_DIR"] = str(folder)
    entries = []
    for sample in corpus.samples():
        expected = _answer(sample.model, sample.feeds)
        (path,) = epkit.cache.folder().iterdir()
        entries.append((sample, expected, path, path.read_bytes()))
        path.unlink()

    def trial(rng):
        os.environ["EPKIT_CACHE_DIR"] = str(folder)
        sample, expected, path, data = rng.choice(entries)
        is_sealed = rng.random() < 0.7
        damaged = _with_damaged_index(rng, data) if is_sealed else damage_bytes(rng, data)
        path.write_bytes(damaged)
        path.chmod(0o600)
        try:
            assert path.stem in [entry.key for entry in epkit.cache.entries()]
            with epkit.InferenceSession(sample.model, providers=["cpu"]) as session:
                describe(session)
                if not is_sealed:
                    np.testing.assert_equal(session.run(None, sample.feeds), expected)
        except epkit.Error as error:
            raise AssertionError("a cache entry made a good model fail") from error
        return "accepted" if path.read_bytes() == damaged else "refused"

    return trial


def cpu_programs(folder):
    """The CPU provider's own section of those files."""
    programs = []
    for _, data in _compiled(folder):
        opened = container.Container(data)
        action = opened.contents["plan"]["steps"][0][0]
        programs.append(bytes(opened.section(action["section"])))
    target = epkit_cpu._choose_device().identity

    def trial(rng):
        data = rng.choice(programs)
        magic, made_for, length = _saving._HEADER.unpack_from(data)
        end = _saving._HEADER.size + length
        index = json.dumps(damage_json(rng, json.loads(data[_saving._HEADER.size : end]))).encode()
        head = _saving._HEADER.pack(magic, made_for, len(index)) + index
        arrays = data[end + -end % container.ALIGNMENT :]
        aligned = container.aligned_bytes(len(head) + -len(head) % 64 + len(arrays)).data
        aligned[:] = head + bytes(-len(head) % container.ALIGNMENT) + arrays
        with guard("cpu", "loading"):  # As core calls it.
            _saving.load(aligned.toreadonly(), target)

    return trial
