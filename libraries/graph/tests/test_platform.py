"""The platform layer. Windows' rules for names are plain Python, and are tested on every system."""

import _thread
import contextlib
import os
import queue
import subprocess
import sys
import threading
import time

import pytest

import epkit_platform as platform
from epkit_graph.support.files import replacing, whole_file
from epkit_platform import _windows_rules as windows, programs
from tests.systems import ON_WINDOWS, not_on_wine, only_on_windows

LONG = "\\".join(["folder" * 10] * 5)


@pytest.mark.parametrize(
    "path",
    [r"C:\w", "C:/w", "C:w", "c:", r"\w", "/w", r"\\host\share\w", "//host/share", r"\\?\C:\w"],
)
def test_windows_paths_that_do_not_start_in_the_folder(path):
    assert windows.is_anchored(path)


@pytest.mark.parametrize(
    "path",
    [
        *("NUL", "nul.bin", "sub/CON", r"aux\w", "COM1 .txt", "lpt²", "CONOUT$"),
        *("w.bin:stream", "w.bin::$DATA", "w.bin.", "w.bin ", ".. /w", "w*", "w\0", ""),
    ],
)
def test_windows_paths_that_name_no_ordinary_file(path):
    assert not windows.can_name_file(path)


@pytest.mark.parametrize("path", ["w", r"sub\w.bin", "./sub//w", "null", "com10", ".w", "вес 1"])
def test_ordinary_windows_paths(path):
    assert windows.can_name_file(path)
    assert not windows.is_anchored(path)


@pytest.mark.parametrize(
    ("path", "opened"),
    [
        ("C:/short/../w", r"C:\w"),
        (f"C:/{LONG}/./w", rf"\\?\C:\{LONG}\w"),
        (rf"\\host\share\{LONG}", rf"\\?\UNC\host\share\{LONG}"),
        (rf"\\?\C:\{LONG}", rf"\\?\C:\{LONG}"),
    ],
    ids=["short", "long", "long and shared", "verbatim"],
)
def test_a_long_windows_path_is_made_verbatim(path, opened):
    assert windows.absolute(path) == opened


@pytest.mark.parametrize(
    ("path", "is_within"),
    [
        (r"c:\MODEL\w", True),
        (rf"\\?\C:\model\{LONG}", True),
        (r"C:\model2\w", False),
        (r"D:\model\w", False),
    ],
    ids=["case", "long", "prefix", "drive"],
)
def test_what_lies_within_a_windows_folder(path, is_within):
    assert windows.is_within(path, r"C:\model") == is_within


def test_a_file_with_a_long_path_is_written_read_and_removed(tmp_path):
    folder = tmp_path.joinpath(*["папка-模型" * 8] * 4)
    os.makedirs(platform.absolute(folder))
    contents = b"a\r\nb\n\x1a!"  # Text mode would change each of these.
    with replacing(folder / "file", mode=0o666, durable=True) as file:
        file.write(contents)
    descriptor, buffer = platform.open_for_reading(folder / "file"), bytearray(9)
    platform.remove(folder / "file")
    assert buffer[: platform.read_at(descriptor, 1, memoryview(buffer))] == contents[1:]
    os.close(descriptor)
    assert os.listdir(platform.absolute(folder)) == []


def test_the_null_device_is_written_directly():
    with whole_file(os.devnull) as file:
        file.write(b"gone")
    assert not os.path.isfile(os.devnull)


def test_the_cache_folder_is_the_users_own(tmp_path, monkeypatch):
    variable = "LOCALAPPDATA" if ON_WINDOWS else "XDG_CACHE_HOME"
    monkeypatch.setenv(variable, str(tmp_path))
    assert platform.user_cache_folder("name") == str(tmp_path / "name")
    monkeypatch.setenv(variable, "relative")
    assert platform.user_cache_folder("name").startswith(os.path.expanduser("~"))


@not_on_wine("Wine does not count handles")
def test_descriptors_are_counted():
    with contextlib.ExitStack() as files:
        before = platform.count_descriptors()
        for _ in range(20):
            files.enter_context(open(__file__, "rb"))
        assert platform.count_descriptors() >= before + 15


def test_a_thread_that_python_did_not_make_is_listed_until_it_ends():
    ids, may_end = queue.Queue(), threading.Event()

    def foreign():
        ids.put(threading.current_thread().native_id)  # As `logging` asks for it.
        may_end.wait()

    _thread.start_new_thread(foreign, ())
    foreign_id = ids.get()
    assert {foreign_id, threading.get_native_id()} <= set(platform.thread_ids())
    may_end.set()
    deadline = time.monotonic() + 30
    while foreign_id in platform.thread_ids():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_ticket_is_not_held_by_a_child_of_its_holder():
    ticket = programs.new_ticket()
    assert programs.holds_ticket(ticket)
    assert programs.holds_ticket(ticket)
    child = f"from epkit_platform import programs; exit(programs.holds_ticket({ticket!r}))"
    assert subprocess.run([sys.executable, "-c", child]).returncode == 0


def test_a_closed_pipe_is_told_from_a_bad_name():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb", buffering=0) as pipe, pytest.raises(OSError) as closed:  # noqa: PT011
        pipe.write(b"!")
    with pytest.raises(OSError) as misnamed:  # noqa: PT011
        os.open("no?such", os.O_RDONLY)
    assert programs.is_closed_pipe(closed.value)
    assert not programs.is_closed_pipe(misnamed.value)


def became(program):
    """The command of a process that gives its place to this Python program."""
    arguments = [sys.executable, "-c", program]
    code = (
        f"from epkit_platform import programs; programs.become({sys.executable!r}, {arguments!r})"
    )
    return [sys.executable, "-c", code]


@pytest.mark.parametrize("status", [0, 7, pytest.param(0xC0000005, marks=only_on_windows)])
def test_a_program_gets_the_streams_and_gives_the_status(status):
    signed = status - (1 << 32) * (status >> 31)
    program = f"import os; print(input() + ' \"back\"', flush=True); os._exit({signed})"
    done = subprocess.run(became(program), input=b"and\n", capture_output=True)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (status, b'and "back"', b"")


def test_killing_the_first_process_ends_the_program():
    command = became("import time; print(flush=True); time.sleep(600)")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
        assert process.communicate(timeout=120)[0] == b""  # The program holds the pipe till then.


@only_on_windows
def test_ctrl_c_is_for_the_program_to_handle():
    program = """if True:
        import os, signal, sys, time
        try:
            os.kill(0, signal.CTRL_C_EVENT)  # To the processes of this console.
            time.sleep(60)
        except KeyboardInterrupt:
            time.sleep(1)
            sys.exit(5)"""
    own_console = subprocess.CREATE_NO_WINDOW
    done = subprocess.run(became(program), capture_output=True, creationflags=own_console)
    assert (done.returncode, done.stderr) == (5, b"")


@only_on_windows
def test_a_library_beside_the_program_is_not_passed_over_in_silence(tmp_path):
    for path in (tmp_path / "onnxruntime.dll", ours := tmp_path / "ours" / "onnxruntime.dll"):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    with pytest.raises(OSError, match=r"lies beside it\. Remedy: rename"):
        programs.become_native(str(tmp_path / "app.exe"), ["app"], str(ours))
