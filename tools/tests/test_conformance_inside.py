"""`epkit test --inside-onnxruntime`."""

from pathlib import Path

import pytest

FLAWED = Path(__file__).with_name("flawed_provider.py")

pytest.importorskip("onnxruntime")


def outcomes(done):
    return {case["name"]: (case["outcome"], case["detail"]) for case in done.json["cases"]}


def test_a_sound_provider_passes_what_it_takes(cli):
    chosen = ["-k", "test_rel[u]", "-k", "test_su[b]", "-k", "contract_close"]
    chosen += ["-k", "test_cast_FLOAT_to_BFLOAT1[6]", "-k", "test_ada[m]"]
    done = cli("test", FLAWED, "--inside-onnxruntime", *chosen, "--json")
    found = outcomes(done)
    assert done.status == 0
    assert "inside onnxruntime" in done.json["device"]
    assert found["test_relu"] == ("passed", "")
    assert found["test_sub"][0] == found["contract_close"][0] == "declined"
    assert "lacks one of its types" in found["test_cast_FLOAT_to_BFLOAT16"][1]
    assert "onnxruntime fails it by itself" in found["test_adam"][1]


def test_a_wrong_answer_fails(cli):
    done = cli(
        "test", f"{FLAWED}:flaw=off_by_one", "--inside-onnxruntime", "-k", "test_rel[u]", "--json"
    )
    assert (done.status, outcomes(done)["test_relu"][0]) == (1, "wrong")
