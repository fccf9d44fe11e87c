"""What happens to a live session when others touch the files that it came from."""

import os
import shutil

import numpy as np
import onnx
import pytest

import epkit
import epkit.cache
from core.tests.cache.providers import affine, overwrite
from core.tests.support import floats, model
from epkit._artifacts import container
from epkit._planning import compilation
from epkit_graph.load import storage
from tests.systems import ON_WINDOWS

WIDTH = 800  # The weights take over 1 MiB even in 16 bits, so they are mapped.
X = {"x": np.ones((1, WIDTH), np.float32)}
UNCACHED = epkit.SessionOptions(enable_compile_cache=False)
ONE_DATE = (1, 1)  # As reproducible builds give to all their files.


def product(weight):
    proto = model(f"g (float[1, {WIDTH}] x) => (float[1, n] y) {{ p = MatMul(x, w)  y = Neg(p) }}")
    weights = np.full((WIDTH, WIDTH), weight, np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return proto


def compiled_file(folder, weight):
    epkit.compile(product(weight), folder / "model.epkit", providers=["cpu"])
    return folder / "model.epkit", folder / "model.epkit"


def model_file(folder, weight):
    onnx.save(product(weight), folder / "model.onnx")
    return folder / "model.onnx", folder / "model.onnx"


def external_data(folder, weight):
    onnx.save(product(weight), folder / "model.onnx", save_as_external_data=True, location="data")
    return folder / "model.onnx", folder / "data"


def cache_entry(folder, weight):
    before = set(epkit.cache.folder().glob("*"))
    source = product(weight).SerializeToString()
    epkit.InferenceSession(source, providers=["cpu"]).close()
    (entry,) = set(epkit.cache.folder().glob("*")) - before
    return source, entry


def copy_with_date(source, target):
    """As `cp -p`, but Windows does not let a mapped file be emptied first."""
    with open(target, "r+b" if ON_WINDOWS else "wb") as file:
        file.write(source.read_bytes())
    shutil.copystat(source, target)


@pytest.fixture
def opened(tmp_path):
    """Gives a session, a file that it depends on, and that file as another build has it."""

    def open_session(build, options):
        built = []
        for weight in (1, 2):
            (folder := tmp_path / str(weight)).mkdir()
            built.append(build(folder, weight))
            os.utime(built[-1][1], ONE_DATE)
        (source, file), (_, other) = built
        assert file.stat().st_size == other.stat().st_size
        session = epkit.InferenceSession(source, options, ["cpu"])
        assert session.run(None, X)[0][0, 0] == -WIDTH
        return session, file, other

    return open_session


READ = [
    (model_file, None),
    (model_file, UNCACHED),
    (external_data, None),
    (external_data, UNCACHED),
]
MAPPED = [(compiled_file, None), (cache_entry, None)]


@pytest.mark.parametrize(("build", "options"), MAPPED)
def test_a_copy_that_keeps_the_date_fails_the_next_run(opened, build, options):
    session, file, other = opened(build, options)
    copy_with_date(other, file)
    with pytest.raises(epkit.InvalidModel, match=f"{file.name} was overwritten"):
        session.run(None, X)


@pytest.mark.parametrize(("build", "options"), [*READ, (compiled_file, None)])
def test_a_copy_that_keeps_the_date_fails_the_next_compile(opened, build, options, monkeypatch):
    monkeypatch.setattr(storage, "_CHEAP_TO_HASH", 0)  # A round date is cause enough.
    session, file, other = opened(build, options)
    assert session.run(["p"], X)[0][0, 0] == WIDTH
    copy_with_date(other, file)
    with pytest.raises(epkit.InvalidModel, match=file.name):
        session.run(["p", "x"], X)


@pytest.mark.parametrize(("build", "options"), READ + MAPPED)
def test_touching_a_file_without_writing_into_it_harms_no_session(opened, build, options):
    session, file, other = opened(build, options)
    link = file.with_name("link")
    for touch in (
        lambda: file.chmod(0o400),
        lambda: os.link(file, link),
        lambda: link.rename(file.with_name("moved")),
        lambda: file.rename(link) if ON_WINDOWS else other.replace(file),  # It refuses the latter.
    ):
        touch()
        assert session.run(None, X)[0][0, 0] == -WIDTH
    assert session.run(["p"], X)[0][0, 0] == WIDTH


def test_a_date_that_is_put_back_hides_nothing_in_a_small_file(tmp_path):
    source, file = external_data(tmp_path, 1)
    session, before = epkit.InferenceSession(source, UNCACHED, ["cpu"]), file.stat()
    overwrite(file, -1, b"!")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(epkit.InvalidModel, match="has changed"):
        session.set_providers(["cpu"])


def test_runs_without_a_pause_share_a_check_but_not_for_long(monkeypatch):
    now, checks = 10**9, []
    monkeypatch.setattr(compilation, "perf_counter_ns", lambda: now)
    call = compilation._checked(lambda inputs, context: [], lambda: checks.append(now - 10**9))
    for pause in [0, 10_000, 30_000, *[20_000] * 101]:
        now += pause
        call([], None)
    assert checks == [0, 40_000, 2_060_000]


def test_a_mapped_partition_of_the_cache_is_watched(chip):
    chip.padding = container.MAP_THRESHOLD
    epkit.InferenceSession(model(affine()), providers=["chip"]).close()
    session = epkit.InferenceSession(model(affine()), providers=["chip"])
    assert (session.run(None, {"x": floats(1)})[0], chip.loads) == (3, 1)
    (entry,) = epkit.cache.folder().iterdir()
    overwrite(entry, 100, b"?")
    with pytest.raises(epkit.InvalidModel, match="was overwritten"):
        session.run(None, {"x": floats(1)})


def test_using_and_listing_a_mapped_entry_gives_its_readers_no_cause_to_check_it(tmp_path):
    source, entry = cache_entry(tmp_path, 1)
    epkit.InferenceSession(source, providers=["cpu"]).close()
    before = entry.stat().st_ctime_ns
    epkit.InferenceSession(source, providers=["cpu"]).close()
    epkit.cache.entries()
    assert entry.stat().st_ctime_ns == before
