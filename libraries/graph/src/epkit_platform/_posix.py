"""Linux. What other POSIX systems lack, such as `/proc`, is looked for before it is used."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Callable

assert sys.platform != "win32"

NAME = os.uname().sysname

_DESCRIPTORS = "/proc/self/fd"
_THREADS = "/proc/self/task"


def absolute(path: str | os.PathLike[str]) -> str:
    """A path that holds in any working directory, and that the system can open however long it is.

    Unlike `abspath` this keeps `..`, which may follow a link.
    """
    text = os.fsdecode(path)
    return text if os.path.isabs(text) else os.path.join(os.getcwd(), text)


def real_path(path: str | os.PathLike[str]) -> str:
    """As `absolute`, with all links followed."""
    return os.path.realpath(path)


def narrow_path(path: str | os.PathLike[str]) -> bytes:
    """An existing path as a `char*` that `fopen` takes. Raises `OSError` if it has no such form."""
    return os.fsencode(path)


def is_within(path: str, folder: str) -> bool:
    """Whether one real path is another, or lies below it."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def is_anchored(path: str) -> bool:
    """Whether the path, if joined to a folder, would leave out some of that folder."""
    return os.path.isabs(path)


def can_name_file(relative_path: str) -> bool:
    """Whether the path could lead to an ordinary file. The disk is not asked."""
    return bool(relative_path) and "\0" not in relative_path


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Whether the name stands for something that is already open, such as standard output."""
    return os.path.abspath(path).startswith(
        ("/dev/stdout", "/dev/stderr", "/dev/fd/", _DESCRIPTORS)
    )


def open_for_reading(path: str | os.PathLike[str]) -> int:
    """A descriptor that does not keep others from writing, renaming or deleting the file."""
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Else a named pipe would wait for a writer.


def read_at(descriptor: int, offset: int, buffer: memoryview) -> int:
    """Read into the start of `buffer`, and give the count. Threads may share the descriptor."""
    return os.preadv(descriptor, [buffer], offset)


def change_time(descriptor: int, status: os.stat_result) -> int:
    """When the file or its attributes last changed, in any unit. Copying does not put it back."""
    return status.st_ctime_ns


def open_nameless(folder: str, mode: int) -> tuple[int, Callable[[str], None]]:
    """A new file that vanishes with its process, and a function that gives it a name.

    Raises `OSError` where there are no such files.
    """
    if not (hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS)):
        raise OSError(errno.ENOTSUP, "every file needs a name here")
    descriptor = os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
    # Only with a descriptor for the folder does `link` follow the symbolic link.
    source = f"{_DESCRIPTORS}/{descriptor}"
    return descriptor, lambda name: os.link(source, name, src_dir_fd=descriptor)


def replace(source: str, target: str | os.PathLike[str]) -> None:
    """As `os.replace`. Where a file that is in use must stay, the `PermissionError` says so."""
    os.replace(source, target)


def remove(path: str | os.PathLike[str]) -> None:
    """As `os.unlink`, with the same exception as in `replace`."""
    os.unlink(path)


def user_cache_folder(name: str) -> str:
    """Where this user's caches of that name belong. The folder need not exist."""
    root = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(root):
        root = os.path.expanduser("~/.cache")
    # A user without a home gets a folder that cannot be made, not one named "~".
    return os.path.join(root if os.path.isabs(root) else os.devnull, name)


def make_private_folder(path: str) -> None:
    """Create the folder if it is missing, and close it to other users."""
    os.makedirs(path, mode=0o700, exist_ok=True)
    status = os.stat(path)
    if status.st_uid != os.geteuid():
        raise OSError(errno.EPERM, "the folder belongs to another user")
    if status.st_mode & 0o077:
        os.chmod(path, stat.S_IMODE(status.st_mode) & 0o700)


def is_own_file(descriptor: int) -> bool:
    """Whether it is an ordinary file of this user, which no other user can write."""
    status = os.fstat(descriptor)
    is_shared = status.st_uid != os.geteuid() or status.st_mode & 0o022
    return stat.S_ISREG(status.st_mode) and not is_shared


def library_name(stem: str) -> str:
    """The file of a shared library: `libstem.so`, or `stem.dll` on Windows."""
    return f"lib{stem}.dylib" if sys.platform == "darwin" else f"lib{stem}.so"


def architecture() -> str:
    """What this process's code is for, by Linux's name on every system: `x86_64` or `aarch64`."""
    return os.uname().machine.replace("arm64", "aarch64")


def usable_processors() -> int:
    """How many logical processors this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in every forked child. Windows has none."""
    os.register_at_fork(after_in_child=reset)


def around_fork(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Call these in the parent, at every fork."""
    os.register_at_fork(before=before, after_in_parent=after)


def thread_ids() -> list[int | None]:
    """The native id of each thread: those of native code too, where the system lists them."""
    try:
        return list(map(int, os.listdir(_THREADS)))
    except FileNotFoundError:
        import threading

        return [thread.native_id for thread in threading.enumerate()]


def count_descriptors() -> int:
    """How many descriptors the process has open, or handles on Windows."""
    return len(os.listdir("/dev/fd"))
