"""What each release wrote still opens, and what it offered is still there."""

import pickle
import re
import warnings

import pytest
from cpu_testing import assert_same, run_cpu

import epkit
from epkit.diagnostics import read_trace, summarize
from epkit_tools.conformance import Runner, cases
from tests import public_api
from tests.released.record import FEEDS, RELEASES, source_model


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def assert_answers(session):
    assert_same(session.run(None, FEEDS), run_cpu(source_model(), FEEDS), 1e-3)


@pytest.mark.parametrize("provider", ["cpu", "reference"])
def test_a_compiled_file_opens(release, provider):
    with warnings.catch_warnings(action="ignore", category=epkit.CompileWarning):  # It is stale.
        session = epkit.InferenceSession(release / f"{provider}.epkit")
    assert list(session.placement.counts) == [provider]
    assert_answers(session)


def test_a_pickled_session_opens(release):
    session = pickle.loads((release / "session.pickle").read_bytes())
    options = session.get_session_options()
    assert options.intra_op_num_threads == 1
    assert options.graph_optimization_level == epkit.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert_answers(session)


def test_a_trace_is_read_whole(release):
    trace = release / "trace.json"
    events = list(read_trace(trace))
    assert len(events) == trace.read_text().count("\n{")
    assert summarize(events).runs == 3


def test_a_list_of_known_failures_is_read(release):
    with Runner("cpu", known_failures=release / "known_failures.toml") as runner:
        (case,) = cases(names=["test_ab[s]"])
        assert runner.run(case).reason == "It has only Relu."


def entries(text):
    """For each name in a description of the API, the words that follow it."""
    found, section, owner = {}, "", ""
    for line in filter(None, text.splitlines()):
        name, rest = re.fullmatch(r"\s*([^(:=]+)(.*)", line).groups()
        if line.startswith("["):
            section = line
        elif line.startswith(" "):
            found[section, owner, name] = rest
        else:
            found[section, owner := name, ""] = rest
    return {key: re.findall(r"[^\s(),:]+", rest) for key, rest in found.items()}


def has_only_grown(old, new, *, is_hook):
    """Parameters with defaults may be added, where they move no positional one.

    A hook's need no default: an implementation is given just the arguments that it names.
    """
    positional = old[: old.index("*")] if "*" in old else old
    added = [word for word in new if word not in old]
    return (
        new[: len(positional)] == positional
        and set(old) <= set(new)
        and all(is_hook or word == "*" or "=" in word for word in added)
    )


def test_the_api_has_only_grown(release):
    old = entries((release / "public_api.txt").read_text())
    new = entries(public_api.PINNED.read_text())
    assert old.keys() - new.keys() == set()
    # A method that took anything only to raise an error may get real parameters once it works.
    old = {key: words for key, words in old.items() if words != ["*_"]}
    hooks = {key for key in old if key[0] == "[epkit.sdk.hookspecs]"}
    assert [
        key for key in old if not has_only_grown(old[key], new[key], is_hook=key in hooks)
    ] == []
