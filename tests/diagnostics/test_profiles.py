import errno
import gc
import json
import os
import threading
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import epkit
from epkit.diagnostics import ProfileError, ProfileLevel, TraceFile, read_trace, summarize
from epkit_diagnostics import _profile as profile_module
from tests.diagnostics.support import FEEDS, KERNELS, chain, named, open_session, wait_until
from tests.systems import needs_fork, not_on_windows


def profiled_options(prefix):
    options = epkit.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(prefix)
    return options


def run(session, count):
    for _ in range(count):
        session.run(None, FEEDS)


def encloses(outer, inner):
    return outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]


def test_a_profile_holds_runs_partitions_copies_and_kernels_on_one_clock(session):
    run(session, 1)
    with session.profile() as profile:
        run(session, 1)
    run_id = session.last_run.run_id
    run(session, 1)

    timed = [event for event in profile.events if event["ph"] == "X"]
    categories = [event["cat"] for event in timed]
    assert categories == ["Copy", "Node", "Partition", "Copy", "Partition", "Session"]
    upload, kernel, on_chip, download, on_host, whole = timed
    assert all(encloses(whole, event) for event in timed)
    assert encloses(on_chip, kernel)
    assert {event["args"]["run_id"] for event in timed} == {run_id}
    assert {(event["pid"], event["tid"]) for event in timed} == {
        (os.getpid(), threading.get_native_id())
    }
    assert (upload["name"], download["name"]) == ("host to chip", "chip to host")
    assert upload["args"]["size"] == 32
    assert (on_chip["args"]["provider"], on_host["args"]["provider"]) == ("chip", "plain")
    assert (whole["name"], whole["args"]["providers"]) == ("model_run", ["chip", "plain"])
    assert kernel["name"] == "relu0_kernel_time"
    expected = {
        "op_name": "Relu+Neg",
        "provider": "chip",
        "nodes": ["relu0", "neg1"],
        "input_type_shape": [{"float": [2, 4]}],
        "output_type_shape": [{"float": [2, 4]}],
        "output_size": "32",
    }
    assert {key: kernel["args"][key] for key in expected} == expected


def test_profiles_overlap_at_their_own_levels_and_providers_follow(chip, session):
    with session.profile(level=ProfileLevel.RUNS) as outer:
        run(session, 1)
        with session.profile() as inner:
            run(session, 2)
    assert chip.profile_levels == [1, 2, 1, 0]
    assert (outer.summary().runs, outer.summary().operators) == (3, ())
    assert inner.summary().runs == 2
    assert [(op.name, op.calls) for op in inner.summary().operators] == [("Relu+Neg", 2)]


def test_the_cpu_providers_kernels_show_each_runs_own_shapes():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17]>
        g (float[n, 4] x) => (float[4, n] y) { [turn] y = Transpose(x) }""")
    rows = [2, 2, 3, 2]
    with epkit.InferenceSession(model, providers=["cpu"]) as session, session.profile() as profile:
        for count in rows:
            session.run(None, {"x": np.ones((count, 4), np.float32)})
    kernels = named(profile.events, "turn_kernel_time")
    shapes = [kernel["args"]["output_type_shape"] for kernel in kernels]
    assert shapes == [[{"float": [4, count]}] for count in rows]
    assert all(map(encloses, named(profile.events, "cpu#0"), kernels))


def test_a_profile_sees_only_its_session(session):
    with open_session() as other, session.profile() as profile:
        run(other, 1)
    assert profile.summary().runs == 0


def test_start_and_end_any_number_of_times(session, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for count in (1, 2, 3):
        session.start_profiling()
        with pytest.raises(ProfileError, match="already"):
            session.start_profiling()
        run(session, count)
        events = json.loads(Path(session.end_profiling()).read_text())
        assert len(named(events, "model_run")) == count
    assert len(list(tmp_path.glob("*.json"))) == 3
    assert session.end_profiling() == ""


@pytest.mark.parametrize("ending", ["close", "collection"])
def test_the_file_is_complete_without_end_profiling(chip, tmp_path, ending):
    session = open_session(options=profiled_options(tmp_path / "trace"))
    run(session, 5)
    if ending == "close":
        session.close()
    else:
        del session
        gc.collect()
    (path,) = tmp_path.glob("trace_*.json")
    events = json.loads(path.read_text())
    assert len(named(events, "model_run")) == 5
    assert named(events, "model_loading_array")
    assert named(events, "session_initialization")
    assert events[-1]["name"] == "session_ended"


def test_story_nobody_ends_the_profile_and_the_process_exits(service, tmp_path):
    service("enable_profiling", str(tmp_path / "trace"))
    service("run", 7)
    service.exit()
    (path,) = tmp_path.glob("trace_*.json")
    assert len(named(json.loads(path.read_text()), "model_run")) == 7
    assert service.errors() == ""


def test_story_nobody_ends_the_profile_and_the_process_is_killed(service, tmp_path):
    service("enable_profiling", str(tmp_path / "trace"))
    service("run", 7)
    (path,) = tmp_path.glob("trace_*.json")
    wait_until(lambda: path.read_text().count('"model_run"') == 7)
    service.process.kill()
    service.process.wait()
    assert len(named(json.loads(path.read_text()), "model_run")) == 7


@needs_fork
def test_forked_children_leave_the_file_alone_and_can_write_their_own(service, tmp_path):
    service("enable_profiling", str(tmp_path / "trace"))
    service("run", 1)
    assert service("fork_and_exit", 50) == 0
    assert service("profile_in_worker", str(tmp_path / "worker.json")) == 0
    service("run", 1)
    parent = json.loads(Path(service("end_profiling")).read_text())
    assert [event["pid"] for event in named(parent, "model_run")] == [service.pid] * 2
    assert len(named(json.loads((tmp_path / "worker.json").read_text()), "model_run")) == 3


@pytest.mark.parametrize("ending", ["end_profiling", "close"])
@pytest.mark.parametrize(
    ("path", "number"),
    [
        pytest.param("/dev/full", errno.ENOSPC, marks=not_on_windows("Windows has no /dev/full")),
        ("missing/trace.json", errno.ENOENT),
    ],
)
def test_an_unwritable_trace_is_raised_at_the_end(session, tmp_path, caplog, ending, path, number):
    session.start_profiling(tmp_path / path)
    run(session, 2)
    assert "cannot be written" in caplog.text
    with pytest.raises(ProfileError, match=os.strerror(number)) as raised:
        getattr(session, ending)()
    assert raised.value.errno == number


@not_on_windows("Windows cannot limit the size of a process's files")
def test_a_disk_that_fills_up_fails_no_run_and_keeps_what_fitted(service, tmp_path):
    service("enable_profiling", str(tmp_path / "trace"))
    service("run", 1)
    (path,) = tmp_path.glob("trace_*.json")
    wait_until(lambda: "model_run" in path.read_text())
    service("limit_file_size", 20_000)
    assert service("run", 200) == {"right": 201, "wrong": 0}
    assert service("end_profiling").startswith("ProfileError: The trace")
    assert 1 <= len(named(json.loads(path.read_text()), "model_run")) < 201
    assert service("levels")["profile"] == 0


def test_memory_is_bounded_and_the_rest_is_counted(session, monkeypatch):
    with session.profile() as whole:
        run(session, 50)
    monkeypatch.setattr(profile_module, "MEMORY_LIMIT", 10_000)
    with session.profile() as cut:
        run(session, 50)
    *kept, last = cut.events
    assert 0 < len(kept) < 50
    assert cut.dropped == last["args"]["count"] == len(whole.events) - len(kept)
    assert cut.summary().dropped == cut.dropped


def test_odd_details_still_give_strict_json(chip, session, tmp_path):
    chip.details = {"nan": float("nan"), "count": np.int32(3), 4: b"\xff", "text": '"\n\ud800'}
    with session.profile(tmp_path / "trace.json"):
        run(session, 1)
    events = json.loads((tmp_path / "trace.json").read_text(), parse_constant=pytest.fail)
    (kernel,) = named(events, "relu0_kernel_time")
    expected = {"nan": "nan", "count": 3, "4": "b'\\xff'", "text": '"\n\ud800'}
    assert kernel["args"]["details"] == expected


def test_a_failed_run_is_recorded_with_its_error(chip, session):
    chip.failure = epkit.InvalidInput("index 9 is out of range")
    with session.profile() as profile, pytest.raises(epkit.InvalidInput):
        run(session, 1)
    assert "index 9" in named(profile.events, "model_run")[0]["args"]["error"]


def test_a_trace_cut_at_any_byte_gives_the_events_that_are_whole(tmp_path):
    events = [{"name": f"event {index}", "args": {"text": "}],\n"}} for index in range(3)]
    path = tmp_path / "trace.json"
    with TraceFile(path) as file:
        file.write(events)
    whole = path.read_text()
    for length in range(1, len(whole) + 1):
        path.write_text(whole[:length])
        assert list(read_trace(path)) == events[: whole[:length].count('"}}')]


def test_a_trace_may_be_cut_within_any_kind_of_value(tmp_path):
    event = {"args": {"a": [True, False, None, -1.5e-30, 1e30, {}], "b": '\xe9\U0001f600"\\}]'}}
    path, line = tmp_path / "trace.json", json.dumps(event)
    for length in range(len(line)):
        path.write_text(f"[\n{line},\n{line[:length]}")
        assert list(read_trace(path)) == [event]


def test_a_trace_may_grow_while_it_is_read(tmp_path):
    with TraceFile(tmp_path / "trace.json") as file:
        file.write([{"name": "first"}])
        events = read_trace(file.path)
        assert next(events) == {"name": "first"}
        file.write([{"name": "second"}])
        assert list(events) == []


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "empty"),
        ("{}", "not a JSON array"),
        ("[1]", "other than trace events"),
        ('[{"name":\n,\n{}]', "damaged"),
        ('[{"ph":"X","dur":"long"}]', "damaged"),
        ("[" * 1_000_000, "nested too deeply"),
        ('[{"cat":"Trace","name":"epkit_trace","args":{"version":2}}]', "version 2"),
        ('[{"a":1},{"a" 1},{"a":1}]', "damaged"),
        ('[{"a":1},{"a" 1},{"a":1},{"a', "damaged"),
        ('[{"a":1},{"a":1,{"a":1}]', "damaged"),
        ('[{"a":1},{"a":[1,{"a":1},{"a":1}]', "damaged"),
        ('[{"a":1},{"a":"b}]', "damaged"),
        ('[\n{"a":1},{"a" 1},{"a":1}]\n', "damaged"),
        ('[{"a":1}]{"a":1}]', "after its closing bracket"),
        ('[\n{"a":1}\n]\n[\n{"a":1}\n]\n', "after its closing bracket"),
    ],
    ids=range(15),
)
def test_a_bad_trace_is_a_clear_error(tmp_path, text, reason):
    (tmp_path / "trace.json").write_text(text)
    with pytest.raises(ProfileError, match=reason):
        summarize(read_trace(tmp_path / "trace.json"))


def test_fields_have_onnxruntimes_names_and_types_and_its_traces_are_read(
    session, tmp_path, monkeypatch
):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "theirs")
    model = chain()
    model.ir_version = 10
    peer = onnxruntime.InferenceSession(model.SerializeToString(), options)
    run(peer, 3)
    theirs = list(read_trace(peer.end_profiling()))
    summary = summarize(theirs, skip_runs=1)
    assert summary.runs == 2
    assert {(op.name, op.calls) for op in summary.operators} == {(op, 2) for op in KERNELS}
    assert {total.nodes for total in summary.nodes} == {(node.name,) for node in model.graph.node}

    with session.profile() as profile:
        run(session, 1)
    ours, their = (named(events, "relu0_kernel_time")[0] for events in (profile.events, theirs))
    assert {key: type(value) for key, value in ours.items()} == {
        key: type(value) for key, value in their.items()
    }
    for key in ("op_name", "provider", "node_index"):
        assert type(ours["args"][key]) is type(their["args"][key])
    for key in ("input_type_shape", "output_type_shape", "activation_size", "output_size"):
        assert ours["args"][key] == their["args"][key]
