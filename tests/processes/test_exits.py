import sys

import pytest

from tests.processes.children import check_exit, python


@pytest.mark.skipif(sys.platform != "linux", reason="it needs the attach channel")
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
