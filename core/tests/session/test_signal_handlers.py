"""What the program's own signal handler raises reaches the program, and is nobody's failure."""

import functools
import os
import signal

import onnx
import pytest

import epkit
from core.tests.cache.providers import Storing, affine
from core.tests.support import GeneralPath, Host, floats, model
from epkit import sdk
from epkit._artifacts import container
from epkit.diagnostics import listen

NEG = model("g (float[1] x) => (float[1] y) { y = Neg(x) }")
FOLDED = model("g (float[1] x) => (float[1] y) <float[1] c = {1}> { n = Neg(c)  y = Add(x, n) }")
X = {"x": floats(1)}


def interrupt(*_, **__):
    signal.raise_signal(signal.SIGTERM)


def plain(error):
    def handler(*_):
        raise error

    return handler


def removing_itself(error):
    def handler(number, frame):
        signal.signal(number, signal.SIG_IGN)
        raise error

    return handler


def deleting_its_arguments(error):
    def handler(number, frame):
        del number, frame
        raise error

    return handler


def partial(error):
    def handler(error, number, frame):
        raise error

    return functools.partial(handler, error)


@pytest.fixture
def reaches():
    """`reaches(call, kind)` asserts that the handler's very exception comes out of `call`."""

    def check(call, kind=TimeoutError, style=plain):
        error = kind("the deadline has passed")
        signal.signal(signal.SIGTERM, style(error))
        with pytest.raises(kind) as raised:
            call()
        assert raised.value is error
        assert (error.__context__, getattr(error, "provider", None)) == (None, None)

    previous = signal.getsignal(signal.SIGTERM)
    yield check
    signal.signal(signal.SIGTERM, previous)


@pytest.fixture
def host(register):
    return register("host", Host())


def wrapping_as(kind):
    def fail(*_):
        try:
            interrupt()
        except Exception as error:
            raise kind(str(error)) from None

    return fail


@pytest.mark.parametrize("options", [None, GeneralPath()], ids=["shortcut", "general"])
@pytest.mark.parametrize("kind", [TimeoutError, MemoryError, epkit.Cancelled, epkit.DeviceLost])
@pytest.mark.parametrize("act", [interrupt, wrapping_as(epkit.DeviceLost)])
def test_a_run_neither_wraps_it_nor_fails_over(host, reaches, options, kind, act):
    session = epkit.InferenceSession(NEG, providers=["host"])
    host.before_run = act
    reaches(lambda: session.run(None, X, options), kind)
    host.before_run = lambda partition: None
    assert session.run(None, X) == [-1]
    assert session.last_run.providers == ("host",)


@pytest.mark.parametrize("style", [removing_itself, deleting_its_arguments, partial])
def test_handlers_of_other_styles(host, reaches, style):
    host.before_run = interrupt
    reaches(lambda: epkit.InferenceSession(NEG, providers=["host"]).run(None, X), style=style)


def test_a_providers_own_exception_is_still_its_fault(host, reaches):
    def time_out(partition):
        raise TimeoutError("the driver's")

    session = epkit.InferenceSession(NEG, providers=["host"])
    host.before_run = interrupt
    reaches(lambda: session.run(None, X))
    try:
        session.run(None, X)
    except TimeoutError:  # The handler's exception is the context of what is raised here.
        host.before_run = time_out
        with pytest.raises(epkit.ProviderError, match="the driver's"):
            session.run(None, X)
        with pytest.raises(epkit.InvalidInput):
            session.run(None, {})


@pytest.mark.parametrize("kind", [TimeoutError, ValueError, epkit.CompileError])
@pytest.mark.parametrize("hook", ["devices", "open", "capability", "compile", "profile"])
def test_no_hook_makes_a_fallback_of_it(register, reaches, hook, kind, tmp_path):
    class Interrupted(Host):
        pass

    act = sdk.hookimpl(lambda self: wrapping_as(epkit.DeviceError)())
    setattr(Interrupted, f"epkit_{hook}", act)
    register("host", Interrupted())
    options = epkit.SessionOptions(enable_profiling=True, profile_file_prefix=tmp_path / "trace")
    reaches(lambda: epkit.InferenceSession(NEG, options, ["host"]), kind)


@pytest.mark.parametrize(
    ("place", "source", "provider"),
    [
        ("epkit_cpu._compiler.compile_graph", FOLDED, "host"),
        ("onnx.reference.ReferenceEvaluator", NEG, "reference"),
        ("epkit_graph.load.storage.fill", "file", "chip"),
        ("epkit._artifacts.cache_folder._open_own", "file", "chip"),
        ("epkit._artifacts.container.Writer.add", "file", "chip"),
    ],
    ids=["folding", "reference", "reading the model", "reading the cache", "writing the cache"],
)
def test_creation_does_not_swallow_it(
    register, host, reaches, monkeypatch, tmp_path, place, source, provider
):
    register("chip", Storing())
    if source == "file":
        onnx.save(model(affine()), source := tmp_path / "model.onnx")
    monkeypatch.setattr(place, interrupt)
    reaches(lambda: epkit.InferenceSession(source, providers=[provider]))


def test_compile_does_not_make_a_write_error_of_it(register, reaches, monkeypatch, tmp_path):
    register("chip", Storing())
    monkeypatch.setattr(container.Writer, "finish", interrupt)
    reaches(lambda: epkit.compile(model(affine()), tmp_path / "model.epkit", providers=["chip"]))
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("kind", [TimeoutError, SystemExit])
def test_a_provider_whose_import_it_cut_short_is_not_broken(reaches, monkeypatch, kind):
    monkeypatch.setattr("epkit._plugins.registry._loaded", {})
    with monkeypatch.context() as patch:
        patch.setattr("epkit._entry_points.EntryPoint.load", interrupt)
        reaches(lambda: epkit.provider_status("reference"), kind)
    assert epkit.provider_status("reference").usable


def test_neither_a_feed_nor_a_listener_is_blamed(host, reaches):
    class Slow:
        __array__ = interrupt
        epkit_listen = sdk.hookimpl(lambda self: interrupt())
        epkit_event = sdk.hookimpl(lambda self: None)

    reaches(lambda: epkit.InferenceSession(NEG, providers=["host"]).run(None, {"x": Slow()}))
    reaches(lambda: listen(Slow()))
