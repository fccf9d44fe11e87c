"""`--bucket`, and the check of its padding in `epkit verify`."""

import subprocess
import sys

import numpy as np
import pytest

SUM = "g (float[n] x) => (float[n] y, float[1] total) { y = Neg(x) total = ReduceSum(x) }"
MEAN = SUM.replace("Sum", "Mean")
MASKED_MEAN = """g (float[n] x, float[n] mask) => (float[1] mean)
    { kept = Mul(x, mask) sum = ReduceSum(kept) count = ReduceSum(mask) mean = Div(sum, count) }"""


@pytest.fixture
def feeds(tmp_path):
    np.save(tmp_path / "x.npy", np.array([1, 2], np.float32))
    return "-i", "x=x.npy"


def test_run_pads_with_the_fill_and_trims(cli, model_file, feeds):
    assert (
        cli("run", model_file(SUM), *feeds, "--bucket", "n=1,4:x=10", "-o", "out.npz").status == 0
    )
    assert {name: each.tolist() for name, each in np.load("out.npz").items()} == {
        "y": [-1, -2],
        "total": [23],
    }


@pytest.mark.parametrize("command", ["run", "bench", "profile", "explain", "compile", "verify"])
def test_each_command_gives_the_buckets_to_core(cli, model_file, command):
    assert cli(command, model_file(SUM), "--bucket", "m=4").is_one_error("no free dimension 'm'")


@pytest.mark.parametrize("text", ["n", "n=", "n=a", "n=4,", "n=4:x", "n=4:z=1", "n=9999999999"])
def test_a_bad_bucket_is_one_error(cli, model_file, text):
    assert cli("run", model_file(SUM), "--bucket", text).is_one_error("bucket")


def test_a_compiled_file_keeps_its_buckets_and_can_be_verified(cli, model_file, feeds):
    assert cli("compile", model_file(MEAN), "--bucket", "n=4").status == 0
    assert cli("run", "model.epkit", "--shape", "n=5").is_one_error("largest bucket is 4")
    assert cli("verify", "model.epkit", "--bucket", "n=4", *feeds).status == 1


def test_exec_gives_buckets_to_a_program(model_file):
    program = (
        f"import onnxruntime; session = onnxruntime.InferenceSession({str(model_file(SUM))!r}); "
        "print(*session.run(None, {'x': [1.0, 2.0]}))"
    )
    arguments = ["exec", "--bucket", "n=3:x=10", "--bucket", "other=1", "-c", program]
    printed = subprocess.check_output([sys.executable, "-m", "epkit", *arguments], text=True)
    assert printed == "[-1. -2.] [13.]\n"


def test_verify_names_the_outputs_that_padding_changes(cli, model_file):
    done = cli("verify", model_file(MEAN), "--bucket", "n=4,8")
    assert done.status == 1
    assert "Padded n from 3 to 4 and 8" in done.out
    rows = [line.split()[0] for line in done.out.splitlines() if line]
    assert ("total" in rows, "y" in rows) == (True, False)


def test_verify_pads_feeds_that_fill_a_bucket_exactly(cli, model_file, feeds):
    done = cli("verify", model_file(MEAN), "--bucket", "n=2,4", *feeds, "--json")
    assert (done.status, done.json["padding"]["changed"]) == (1, ["total"])
    assert cli("verify", model_file(SUM), "--bucket", "n=2", *feeds).is_one_error("no bucket pads")


def test_verify_goes_on_to_the_provider_if_a_mask_hides_the_padding(cli, model_file):
    done = cli("verify", model_file(MASKED_MEAN), "--bucket", "n=4:x=7", "--json")
    assert (done.status, done.json["verdict"], done.json["padding"]["harmless"]) == (
        0,
        "agrees",
        True,
    )
    assert cli("verify", "model.onnx", "--bucket", "n=4:mask=1").status == 1
