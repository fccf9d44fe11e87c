import ctypes
import importlib.resources
import importlib.util
import json
import logging
import os
import struct
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx.parser
import pytest

import epkit
from epkit import sdk
from epkit.diagnostics import listen
from epkit.sdk.events import Log
from epkit_etw import PROVIDER_GUID, PROVIDER_NAME, EtwListener
from epkit_etw._tracelogging import provider_guid
from tests.diagnostics.support import wait_until
from tests.systems import ON_WINDOWS, not_on_windows, only_on_windows

HERE = Path(__file__).parent
MODEL = """<ir_version: 10, opset_import: ["": 17]>
negate (float[2] x) => (float[2] y) { [flip] y = Neg(x) }"""
FEEDS = {"x": np.ones(2, np.float32)}
DISABLE, ENABLE, CAPTURE_STATE = range(3)
SESSION, LOGS, PROFILING = 0x1, 0x2, 0x100


class Npu:
    log_level = None
    profile_level = sdk.ProfileLevel.OFF

    def while_running(self):
        pass

    @sdk.hookimpl
    def epkit_log(self, level):
        self.log_level = level

    @sdk.hookimpl
    def epkit_profile(self, level):
        self.profile_level = level

    @sdk.hookimpl
    def epkit_capability(self, nodes):
        return map(sdk.Claim, nodes)

    @sdk.hookimpl
    def epkit_compile(self):
        def negate(inputs, context):
            self.while_running()
            sdk.get_logger("npu").debug("größe %d", 2)
            context.record(sdk.Span("neg", time.perf_counter_ns(), 5, ["flip"], [(1, (2,))]))
            return [-inputs[0]]

        return negate


class Controller:
    """Enables the provider and decodes its events, as Windows' tools would."""

    def __init__(self, path):
        self.path = str(path)
        self.library = ctypes.CDLL(self.path)
        self.library.StandInProvider.restype = ctypes.c_void_p
        self.library.StandInReset(0)

    def provider(self):
        address = self.library.StandInProvider()
        return address and uuid.UUID(bytes_le=ctypes.string_at(address, 16))

    def control(self, code, level=0, any_of=0, all_of=0):
        self.library.StandInControl(code, level, ctypes.c_uint64(any_of), ctypes.c_uint64(all_of))

    def events(self):
        found, out = [], (ctypes.c_uint64 * 6)()
        while self.library.StandInRead(out):
            name, fields = decode(ctypes.string_at(*out[2:4]), ctypes.string_at(*out[4:6]))
            found.append({"event": name, "level": out[0], "keyword": out[1], **fields})
        return found

    def news(self):
        """The events that are no part of a rundown."""
        return [e for e in self.events() if e["event"] != "Session" and not e.get("Replayed")]


def decode(metadata, payload):
    assert struct.unpack_from("<HB", metadata) == (len(metadata), 0)
    event, _, rest = metadata[3:].partition(b"\0")
    fields = {}
    while rest:
        name, _, rest = rest.partition(b"\0")
        kind, rest = rest[0], rest[1:]
        if kind == 1:
            end = next(at for at in range(0, len(payload), 2) if payload[at : at + 2] == b"\0\0")
            value, size = payload[:end].decode("utf-16-le"), end + 2
        else:
            layout = struct.Struct({9: "<q", 13: "<i"}[kind])
            value, size = layout.unpack_from(payload)[0], layout.size
        fields[name.decode()], payload = value, payload[size:]
    assert payload == b""
    return event.decode(), fields


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    if ON_WINDOWS:
        return os.path.abspath(os.environ["EPKIT_ETW_STAND_IN"])  # `make test-windows` builds it.
    path = tmp_path_factory.mktemp("etw") / "advapi32.so"
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    compiler = os.environ.get("CXX", "c++").split()
    subprocess.run([*compiler, *flags, HERE / "advapi32_stand_in.cpp", "-o", path], check=True)
    return path


@pytest.fixture
def etw(stand_in):
    return Controller(stand_in)


@pytest.fixture
def npu():
    provider = Npu()
    epkit.register_provider("npu", provider)
    yield provider
    epkit.unregister_provider("npu")


@pytest.fixture
def session(npu):
    with epkit.InferenceSession(onnx.parser.parse_model(MODEL), providers=["npu"]) as opened:
        yield opened


def test_the_guid_is_derived_as_in_microsofts_documented_example():
    assert str(provider_guid("MyCompany.MyComponent")) == "ce5fa4ea-ab00-5402-8b76-9f76ac858fb5"


def test_nothing_is_asked_for_or_written_until_a_trace_starts(etw, npu, session):
    threads = threading.enumerate()
    with listen(EtwListener(etw.path)):
        assert etw.provider() == PROVIDER_GUID
        assert set(threading.enumerate()) <= set(threads)
        session.run(None, FEEDS)
        assert (npu.log_level, npu.profile_level) == (logging.WARNING, 0)
    assert etw.events() == []
    assert etw.provider() is None


@pytest.mark.parametrize(
    ("request_", "log_level", "profile_level", "names"),
    [
        ((5, LOGS | PROFILING), logging.DEBUG, 2, ["Log", "Kernel", "Partition", "Run"]),
        ((0, 0), logging.DEBUG, 2, ["Log", "Kernel", "Partition", "Run"]),
        ((4, LOGS | PROFILING), logging.INFO, 1, ["Partition", "Run"]),
        ((5, LOGS), logging.DEBUG, 0, ["Log"]),
        ((5, 2**64 - 1, PROFILING), logging.WARNING, 2, ["Kernel", "Partition", "Run"]),
        ((3, SESSION | PROFILING), logging.WARNING, 0, []),
    ],
)
def test_levels_and_keywords_choose(etw, npu, session, request_, log_level, profile_level, names):
    with listen(EtwListener(etw.path)):
        etw.control(ENABLE, *request_)
        assert (npu.log_level, npu.profile_level) == (log_level, profile_level)
        session.run(None, FEEDS)
    assert [event["event"] for event in etw.news()] == names


def test_disabling_puts_the_levels_back(etw, npu, session):
    with listen(EtwListener(etw.path)):
        etw.control(ENABLE, 5)
        etw.control(DISABLE)
        assert (npu.log_level, npu.profile_level) == (logging.WARNING, 0)
        session.run(None, FEEDS)
    assert etw.news() == []


def test_enabling_in_the_middle_of_a_run_gives_the_rundown_and_then_the_next_run(etw, npu, session):
    with listen(EtwListener(etw.path)):
        npu.while_running = lambda: etw.control(ENABLE, 5)
        session.run(None, FEEDS)
        assert (npu.log_level, npu.profile_level) == (logging.DEBUG, sdk.ProfileLevel.KERNELS)
        del npu.while_running
        session.run(None, FEEDS)
    names = [event["event"] for event in etw.events() if not event.get("Replayed")]
    assert names[0] == "Session"
    assert [n for n in names if n != "Session"] == ["Log", "Log", "Kernel", "Partition", "Run"]


def test_a_second_listener_writes_nothing_twice(etw, session):
    with listen(EtwListener(etw.path)):
        etw.control(ENABLE, 4, PROFILING)
        with listen(EtwListener(etw.path)):
            session.run(None, FEEDS)
        assert etw.provider() == PROVIDER_GUID
    assert [event["event"] for event in etw.events()] == ["Partition", "Run"]


def test_a_trace_raises_and_restores_the_levels_of_qnn(etw, monkeypatch):
    qnn = ("qnn", {"emulate": True})
    if not (importlib.util.find_spec("epkit_qnn") and epkit.provider_status(*qnn).usable):
        lacking = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        lacking("QNN's simulator is not installed")
    written, said = [], []
    with (
        epkit.InferenceSession(onnx.parser.parse_model(MODEL), providers=[qnn]) as session,
        listen(EtwListener(etw.path)),
    ):
        session.run(None, FEEDS)
        etw.control(ENABLE, 5)
        session.run(None, FEEDS)
        wait_until(lambda: written.extend(etw.news()) or "Run" in {e["event"] for e in written})
        etw.control(DISABLE)
        session.run(None, FEEDS)  # Delivers what QNN said about the change of level itself.
        monkeypatch.setattr(sdk.get_logger("qnn"), "log", lambda *message: said.append(message))
        session.run(None, FEEDS)
    assert any("QnnGraph_execute" in event.get("Message", "") for event in written)
    assert "flip" in {event.get("Nodes") for event in written}
    assert said == []


def test_a_trace_that_was_already_running_gets_every_field(etw, session):
    etw.library.StandInReset(5)
    with listen(EtwListener(etw.path)):
        session.run(None, FEEDS)
    log, kernel, _, run = etw.news()
    assert (log["level"], log["keyword"], log["Message"]) == (5, LOGS, "größe 2")
    assert (kernel["Nodes"], kernel["Inputs"], kernel["DurationNs"]) == ("flip", "float[2]", 5)
    assert (run["level"], run["keyword"], run["Providers"]) == (4, PROFILING, "npu")
    assert run["TimeNs"] < kernel["TimeNs"] < run["TimeNs"] + run["DurationNs"]


def test_capture_state_writes_the_rundown(etw, session):
    sdk.get_logger("npu").error("a\0b" + "\U0001f600" * 10_000)
    with listen(EtwListener(etw.path)):
        etw.control(ENABLE, 4, SESSION | LOGS)
        first = []
        wait_until(lambda: first.extend(etw.events()) or "\ufffd" in str(first))
        etw.control(CAPTURE_STATE, 4, SESSION)
        *earlier, log = etw.events()  # Without waiting, since the trace may stop now.
    assert [event["event"] for event in first] == [event["event"] for event in (*earlier, log)]
    state = [event for event in earlier if event["event"] == "Session"][-1]
    assert (state["Reason"], json.loads(state["Placement"])["counts"]) == ("rundown", {"npu": 1})
    assert (log["level"], log["Replayed"]) == (2, True)
    assert log["Message"] == "a\ufffdb" + "\U0001f600" * 3498


def test_what_etw_had_no_room_for_is_counted(etw):
    listener = EtwListener(etw.path)
    log = Log(logger="epkit", level=logging.CRITICAL, message="lost")
    with listen(listener):
        etw.control(ENABLE, 1, LOGS)
        for full in (True, True, False):
            etw.library.StandInSetFull(full)
            listener.epkit_event(log)
    dropped, written = etw.events()
    assert (dropped["event"], dropped["Count"], written["event"]) == ("EventsDropped", 2, "Log")


@only_on_windows
@pytest.mark.parametrize(("switch", "registered"), [("", "['advapi32']"), ("0", "[]")])
def test_the_first_session_registers_with_windows_unasked(switch, registered):
    program = f"""
import epkit, onnx.parser, sys, threading
session = epkit.InferenceSession(onnx.parser.parse_model({MODEL!r}), providers=["reference"])
assert not any("etw" in thread.name for thread in threading.enumerate())
from epkit_etw._listener import _registered
print(list(_registered))
"""
    environment = os.environ | {"EPKIT_DIAGNOSTICS": switch}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert (done.stdout.decode().strip(), done.stderr) == (registered, b"")


@not_on_windows("it is about other systems")
def test_the_entry_point_says_that_it_needs_windows():
    with pytest.raises(epkit.InvalidOption, match="needs Windows"):
        listen("etw")


def test_the_recording_profile_names_this_provider_and_its_keywords():
    root = ElementTree.parse(importlib.resources.files("epkit_etw") / "epkit.wprp").getroot()
    providers = {provider.get("Id"): provider for provider in root.iter("EventProvider")}
    assert {each.get("Value") for each in root.iter("EventProviderId")} == set(providers)
    assert {provider.get("Name") for provider in providers.values()} == {f"*{PROVIDER_NAME}"}
    masks = {int(each.get("Value"), 16) for each in root.iterfind(".//Keywords/Keyword")}
    assert masks == {SESSION | LOGS | PROFILING}
