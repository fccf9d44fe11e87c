"""`--check` on the commands that run a model."""

import subprocess
import sys
from pathlib import Path

FLAWED = Path(__file__).with_name("flawed_provider.py")
REUSING = ["-p", f"{FLAWED}:flaw=reuses_output"]
RELU = "g (float[3] x) => (float[3] y) { y = Relu (x) }"


def test_run_reports_a_breach_that_takes_two_runs_to_show(cli, model_file):
    model = model_file(RELU)
    assert cli("run", model, *REUSING).status == cli("run", model, "--check").status == 0
    assert cli("run", model, *REUSING, "--check").is_one_error("'y' of an earlier run")


def test_exec_checks_the_programs_sessions(model_file):
    program = (
        "import sys, numpy, onnxruntime; session = onnxruntime.InferenceSession(sys.argv[1]);"
        "[session.run(None, {'x': numpy.ones(3, 'float32')}) for _ in range(2)]"
    )
    command = [sys.executable, "-m", "epkit_tools", "exec", "--check", *REUSING, "-c", program]
    done = subprocess.run([*command, model_file(RELU)], capture_output=True, text=True)
    assert "'y' of an earlier run" in done.stderr
