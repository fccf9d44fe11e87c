"""`epkit test` and the pytest plugin, with the provider in a real child process."""

import subprocess
import sys
from pathlib import Path

import pytest

from epkit_tools._errors import UsageError
from epkit_tools.conformance import Outcome, Result, Runner, _node_cases, cases
from epkit_tools.conformance._known_failures import KnownFailures
from tests.systems import CRASH

FLAWED = Path(__file__).with_name("flawed_provider.py")


def listing(*entries):
    tables = (
        f'[[failure]]\ncases = ["{c}"]\noutcome = "{o}"\nreason = "Why."\n' for c, o in entries
    )
    return "version = 1\n" + "".join(tables)


def test_a_sound_provider_passes_whatever_it_prints(cli):
    chosen = ["-k", "test_rel[u]", "-k", "test_su[b]", "-k", "contract_*"]
    done = cli("test", f"{FLAWED}:flaw=chatty", *chosen, "--json", "--table", "table.md")
    report = done.json
    assert done.status == 0
    assert (report["passed"], report["declined"], report["failed"]) == (7, 1, 0)
    assert report["operators"] == ["Relu"]
    assert "| Relu | 1 of 1 |" in Path("table.md").read_text()
    assert "| Sub | 0 of 1 |" in Path("table.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "declined every case"),
        (["--min-passed", "0"], ""),
        (["-k", "test_ad[d]", "--min-passed", "node=1"], ""),
        (["-k", "test_ad[d]", "--min-passed", "2"], "1 cases passed"),
        (["-k", "test_ad[d]", "--min-passed", "model=1"], "0 cases of the suite model"),
    ],
)
def test_too_few_passes_are_a_failure(cli, arguments, words):
    done = cli("test", FLAWED, "-k", "test_su[b]", *arguments)
    assert done.is_one_error(words) if words else done.status == 0


@pytest.mark.parametrize(
    ("flaw", "words"),
    [("segfaults", CRASH), ("hangs", "no answer"), ("loses_device", "off the bus")],
)
def test_a_crash_costs_one_case(flaw, words):
    add, relu = cases(names=["test_ad[d]", "test_rel[u]"])
    with Runner(FLAWED, {"flaw": flaw}, timeout=2 if flaw == "hangs" else 60) as runner:
        crash = runner.run(relu)
        runner._timeout = 60
        assert runner.run(add).outcome is Outcome.PASSED
    assert crash.outcome is Outcome.CRASHED
    assert words in crash.detail


def test_the_providers_own_list_excuses_only_what_it_names(cli, flawed_installed):
    (flawed_installed / "known_failures.toml").write_text(
        listing(("test_add", "wrong")), "utf-8-sig"
    )
    done = cli("test", "flawed:flaw=off_by_one", "-k", "test_ad[d]", "-k", "test_rel[u]", "--json")
    assert done.status == 1
    assert [done.json[key] for key in ("passed", "known_failures", "failed")] == [0, 1, 1]


@pytest.mark.parametrize(
    ("outcome", "verdict"),
    [("wrong", "known_failures"), ("passed", "failed"), ("crashed", "failed")],
)
def test_a_listed_case_must_fail_as_listed(tmp_path, outcome, verdict):
    (add,) = cases(names=["test_ad[d]"])
    (tmp_path / "list").write_text(listing(("test_a*", "wrong")))
    known = KnownFailures(tmp_path / "list", ["test_add"])
    assert known.judge(Result(add, Outcome(outcome))).verdict == verdict


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version = ", "not valid TOML"),
        ("version = 2", "expected `version = 1`"),
        (listing(("test_gone", "wrong")), "no case matches"),
        (listing(("test_add", "passed")), "outcome is one of"),
        (listing(("test_add", "wrong"), ("test_*", "wrong")), "two entries"),
        (listing(("test_add", "wrong")).replace("Why.", " "), "`reason`"),
    ],
)
def test_bad_list(tmp_path, text, words):
    (tmp_path / "list").write_text(text)
    with pytest.raises(UsageError, match=words):
        KnownFailures(tmp_path / "list", ["test_add"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([f"{FLAWED}:flaw=no_device"], "plug one in"),
        (["refrence"], "did you mean 'reference'"),
        (["reference", "--op", "Rellu"], "Rellu"),
        (["reference", "-k", "nothing like it"], "no case"),
        (["reference", "--seeds", "9-3"], "a range such as"),
        (["reference", "--seeds", "0-99999999999"], "at most"),
        (["reference", "--min-passed", "nodes=3"], "node=900"),
        (["reference", "--seeds", "0", "--oracle", "delphi"], "onnxruntime"),
        (["reference", "--suite", "node", "--oracle", "onnxruntime"], "--suite graphs"),
        (["reference", "--suite", "node", "--save", "out"], "--suite graphs"),
    ],
)
def test_user_error(cli, arguments, words):
    assert cli("test", *arguments).is_one_error(words)


def test_pytest_plugin(tmp_path):
    (tmp_path / "list").write_text(listing(("test_add", "wrong")))
    (tmp_path / "test_it.py").write_text(f"""
import pytest

@pytest.mark.epkit_provider(
    {str(FLAWED)!r}, {{"flaw": "rounds"}}, known_failures="list",
    names=["test_ad[d]", "test_rel[u]", "test_su[b]", "empty_relu_m0_n5"],
)
def test_conformance(conformance):
    conformance()
""")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "1 failed, 1 passed, 1 skipped, 1 xfailed" in done.stdout


def test_a_damaged_cache_of_cases_is_made_again(tmp_path, monkeypatch):
    sound = _node_cases._open_cache().fp.getvalue()
    for variable in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr(_node_cases, "_pack_cases", lambda: sound)
    path = _node_cases.cache_path()
    path.parent.mkdir()
    path.write_bytes(sound[:100] + b"damage" + sound[106:])
    assert _node_cases._open_cache().testzip() is None
    assert path.read_bytes() == sound
