import ctypes
import json
import logging
import os
import struct
import subprocess
import sys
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

HERE = Path(__file__).parent
MODEL = """<ir_version: 10, opset_import: ["": 17]>
negate (float[2] x) => (float[2] y) { [flip] y = Neg(x) }"""
FEEDS = {"x": np.ones(2, np.float32)}
DISABLE, ENABLE, CAPTURE_STATE = range(3)
SESSION, LOGS, PROFILING = 0x1, 0x2, 0x100


class Npu:
    log_level = None
    profile_level = sdk.ProfileLevel.OFF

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
    with listen(EtwListener(etw.path)):
        assert etw.provider() == PROVIDER_GUID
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
    assert [event["event"] for event in etw.events()] == names


def test_disabling_puts_the_levels_back(etw, npu, session):
    with listen(EtwListener(etw.path)):
        etw.control(ENABLE, 5)
        etw.control(DISABLE)
        assert (npu.log_level, npu.profile_level) == (logging.WARNING, 0)
        session.run(None, FEEDS)
    assert etw.events() == []


def test_a_trace_that_was_already_running_gets_every_field(etw, session):
    etw.library.StandInReset(5)
    with listen(EtwListener(etw.path)):
        session.run(None, FEEDS)
    log, kernel, _, run = etw.events()
    assert (log["level"], log["keyword"], log["Message"]) == (5, LOGS, "größe 2")
    assert (kernel["Nodes"], kernel["Inputs"], kernel["DurationNs"]) == ("flip", "float[2]", 5)
    assert (run["level"], run["keyword"], run["Providers"]) == (4, PROFILING, "npu")
    assert run["TimeNs"] < kernel["TimeNs"] < run["TimeNs"] + run["DurationNs"]


def test_capture_state_writes_the_rundown(etw, session):
    sdk.get_logger("npu").error("a\0b" + "\U0001f600" * 10_000)
    with listen(EtwListener(etw.path)):
        etw.control(ENABLE, 4, SESSION | LOGS)
        etw.control(CAPTURE_STATE, 4, SESSION)
    *earlier, log = etw.events()
    state = [event for event in earlier if event["event"] == "Session"][-1]
    assert (state["Reason"], json.loads(state["Placement"])["counts"]) == ("rundown", {"npu": 1})
    assert (log["level"], log["Replayed"]) == (2, True)
    assert log["Message"] == "a\ufffdb" + "\U0001f600" * 3498


def test_what_etw_had_no_room_for_is_counted(etw):
    listener = EtwListener(etw.path)
    log = Log(logger="epkit", level=logging.ERROR, message="lost")
    with listen(listener):
        etw.control(ENABLE, 2, LOGS)
        for full in (True, True, False):
            etw.library.StandInSetFull(full)
            listener.epkit_event(log)
    dropped, written = etw.events()
    assert (dropped["event"], dropped["Count"], written["event"]) == ("EventsDropped", 2, "Log")


@pytest.mark.skipif(sys.platform == "win32", reason="works there")
def test_the_entry_point_says_that_it_needs_windows():
    with pytest.raises(epkit.InvalidOption, match="needs Windows"):
        listen("etw")


def test_the_recording_profile_names_this_provider_and_its_keywords():
    root = ElementTree.parse(HERE.parent / "epkit.wprp").getroot()
    providers = {provider.get("Id"): provider for provider in root.iter("EventProvider")}
    assert {each.get("Value") for each in root.iter("EventProviderId")} == set(providers)
    assert {provider.get("Name") for provider in providers.values()} == {f"*{PROVIDER_NAME}"}
    masks = {int(each.get("Value"), 16) for each in root.iterfind(".//Keywords/Keyword")}
    assert masks == {SESSION | LOGS | PROFILING}
