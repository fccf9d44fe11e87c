import sys

import numpy as np
import pytest

import epkit
from core.tests.support import model
from tests.processes.children import check_exit, check_exit_under_runs, python


def test_a_process_ends_cleanly_while_daemon_threads_use_its_sessions(tmp_path):
    check_exit(0, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs the C library's exit hooks")
def test_a_native_run_may_outlive_the_interpreter():
    script = """if True:
        import ctypes, gc, time
        import epkit
        from tests.processes.exiting import MODEL, keep, run

        session = epkit.InferenceSession(MODEL, providers=["cpu"])
        for _ in range(6):
            keep(lambda: run(session, 8, trips=2**62))
            time.sleep(0.02)
        gc.freeze()  # So that Python is gone before some of the runs next ask it for signals.
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc.sleep, ctypes.c_void_p(1), None)
        print("ending")"""
    assert python("-c", script) == "ending\n"


def test_a_python_step_may_outlive_the_interpreter(tmp_path):
    words = model("g (string[n] x) => (string[n] y) { y = StringNormalizer (x) }")
    words.graph.node[0].attribute.add(name="case_change_action", s=b"UPPER", type="STRING")
    session = epkit.InferenceSession(words, providers=["cpu"], strict=True)
    check_exit_under_runs(session, {"x": np.array(["word"] * 100_000, object)}, tmp_path)


def test_a_kernel_of_the_example_provider_may_outlive_the_interpreter(tmp_path):
    double = model("g (float[n] x) => (float[n] y) { y = Add (x, x) }")
    session = epkit.InferenceSession(double, providers=["toychip"], strict=True)
    check_exit_under_runs(session, {"x": np.ones(1 << 20, np.float32)}, tmp_path)


def test_exit_handlers_can_run_compile_and_close():
    script = """if True:
        import atexit

        @atexit.register  # The first to be registered, and so the last to be called.
        def last():
            session.set_providers(["reference"])
            run(session, 2)
            session.close()
            print(session)

        import tempfile, warnings
        import epkit
        from tests.processes.exiting import MODEL, run

        warnings.simplefilter("ignore", epkit.FallbackWarning)
        with tempfile.NamedTemporaryFile() as file:
            file.write(MODEL)
            file.flush()
            session = epkit.InferenceSession(file.name, providers=["cpu"])"""
    assert python("-c", script).endswith(": closed>\n")
