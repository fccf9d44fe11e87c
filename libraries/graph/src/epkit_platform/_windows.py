"""Windows. `_posix` says what each function is for."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import msvcrt
import os
import stat
import sys
import threading
from collections.abc import Callable
from typing import Any

import ntsecuritycon
import win32api
import win32file
import win32security

from epkit_platform._win32 import only_this_user, os_errors, this_user
from epkit_platform._windows_rules import (
    absolute as absolute,
    can_name_file as can_name_file,
    is_anchored as is_anchored,
    is_stream as is_stream,
    is_within as is_within,
    real_path as real_path,
    remove as remove,
    replace as replace,
)

assert sys.platform == "win32"

NAME = "Windows"

_SNAPSHOT_OF_THREADS = 4
_SHARE_ALL = win32file.FILE_SHARE_READ | win32file.FILE_SHARE_WRITE | win32file.FILE_SHARE_DELETE
_OWNER_AND_ACCESS = (
    win32security.OWNER_SECURITY_INFORMATION | win32security.DACL_SECURITY_INFORMATION
)
_WRITING = (
    ntsecuritycon.FILE_WRITE_DATA
    | ntsecuritycon.FILE_APPEND_DATA
    | ntsecuritycon.WRITE_DAC
    | ntsecuritycon.WRITE_OWNER
)
_SUPERUSERS = (win32security.WinLocalSystemSid, win32security.WinBuiltinAdministratorsSid)

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_seek_lock = threading.Lock()


def narrow_path(path: str | os.PathLike[str]) -> bytes:
    """In the system's code page, not in UTF-8. Where that lacks a letter, the 8.3 name serves."""
    text = os.fsdecode(path)
    with contextlib.suppress(UnicodeEncodeError):
        return text.encode("mbcs")
    with contextlib.suppress(UnicodeEncodeError), os_errors(text):
        return str(win32api.GetShortPathName(text)).encode("mbcs")
    raise OSError(errno.EILSEQ, "the system's code page cannot spell this path", text)


def open_for_reading(path: str | os.PathLike[str]) -> int:
    """While `os.open` holds a file, nobody can delete or rename it."""
    if "\0" in os.fsdecode(path):
        raise ValueError("embedded null character")
    folders_too = win32file.FILE_FLAG_BACKUP_SEMANTICS
    with os_errors(os.fsdecode(path)):
        handle = win32file.CreateFile(
            absolute(path),
            win32file.GENERIC_READ,
            _SHARE_ALL,
            None,
            win32file.OPEN_EXISTING,
            folders_too,
            None,
        )
    descriptor = msvcrt.open_osfhandle(int(handle), os.O_RDONLY | os.O_NOINHERIT)
    handle.Detach()
    return descriptor


def read_at(descriptor: int, offset: int, buffer: memoryview) -> int:
    with _seek_lock, open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffer)


def change_time(descriptor: int, status: os.stat_result) -> int:
    """Python's `st_ctime` is the time of creation here, and pywin32 gives only milliseconds."""
    handle, basic_info = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), (ctypes.c_int64 * 5)()
    kind, size = win32file.FileBasicInfo, ctypes.sizeof(basic_info)
    if not _kernel32.GetFileInformationByHandleEx(handle, kind, basic_info, size):
        raise ctypes.WinError(ctypes.get_last_error())
    _created, _read, _written, changed, _attributes = basic_info
    return int(changed)


def open_nameless(folder: str, mode: int) -> tuple[int, Callable[[str], None]]:
    raise OSError(errno.ENOTSUP, "every file needs a name here")


def user_cache_folder(name: str) -> str:
    root = os.environ.get("LOCALAPPDATA", "")
    if not os.path.isabs(root):
        root = os.path.expanduser(r"~\AppData\Local")
    return os.path.join(root if os.path.isabs(root) else os.devnull, name)


def make_private_folder(path: str) -> None:
    path = absolute(path)
    os.makedirs(path, exist_ok=True)
    with os_errors(path):
        security = win32security.GetFileSecurity(path, _OWNER_AND_ACCESS)
        if not _is_trusted(security.GetSecurityDescriptorOwner()):
            raise OSError(errno.EPERM, "the folder belongs to another user")
        if _admits_others(security, ~0):
            inherited = win32security.OBJECT_INHERIT_ACE | win32security.CONTAINER_INHERIT_ACE
            win32security.SetNamedSecurityInfo(
                path,
                win32security.SE_FILE_OBJECT,
                win32security.DACL_SECURITY_INFORMATION
                | win32security.PROTECTED_DACL_SECURITY_INFORMATION,
                None,
                None,
                only_this_user(inherited),
                None,
            )


def is_own_file(descriptor: int) -> bool:
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        return False
    with os_errors():
        security = win32security.GetKernelObjectSecurity(
            msvcrt.get_osfhandle(descriptor), _OWNER_AND_ACCESS
        )
    owner = security.GetSecurityDescriptorOwner()
    return _is_trusted(owner) and not _admits_others(security, _WRITING)


def _is_trusted(user: Any) -> bool:
    """Administrators own the files of an elevated process, and can take any other, as root can."""
    trusted = [this_user(), *map(win32security.CreateWellKnownSid, _SUPERUSERS)]
    return user is not None and user in trusted


def _admits_others(security: Any, rights: int) -> bool:
    entries = security.GetSecurityDescriptorDacl()
    if entries is None:  # That admits everyone.
        return True
    return any(
        kind == win32security.ACCESS_ALLOWED_ACE_TYPE and granted & rights and not _is_trusted(user)
        for (kind, _), granted, *_, user in map(entries.GetAce, range(entries.GetAceCount()))
    )


def library_name(stem: str) -> str:
    return f"{stem}.dll"


def architecture() -> str:
    """`platform.machine` is slow here, and names the computer even for an emulated process."""
    import sysconfig

    name = sysconfig.get_platform()
    return {"win-amd64": "x86_64", "win-arm64": "aarch64"}.get(name, name)


def usable_processors() -> int:
    return os.cpu_count() or 1


def after_fork(reset: Callable[[], object]) -> None:
    """There is no fork."""


def around_fork(before: Callable[[], object], after: Callable[[], object]) -> None:
    """There is no fork."""


class _ThreadEntry(ctypes.Structure):
    """THREADENTRY32."""

    _fields_ = [
        (name, ctypes.c_uint32)
        for name in ("size", "usage", "thread", "process", "priority", "boost", "flags")
    ]


def thread_ids() -> list[int | None]:
    """Python's own list lacks native threads, and keeps those that have called it and ended."""
    snapshot = _kernel32.CreateToolhelp32Snapshot(_SNAPSHOT_OF_THREADS, 0)  # Not in pywin32.
    if snapshot == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    found: list[int | None] = []
    entry, read = _ThreadEntry(size=ctypes.sizeof(_ThreadEntry)), _kernel32.Thread32First
    try:
        while read(ctypes.c_void_p(snapshot), ctypes.byref(entry)):
            if entry.process == os.getpid():
                found.append(entry.thread)
            read = _kernel32.Thread32Next
    finally:
        win32api.CloseHandle(snapshot)
    return found


def count_descriptors() -> int:
    count, this_process = ctypes.c_ulong(), ctypes.c_void_p(-1)
    if not _kernel32.GetProcessHandleCount(this_process, ctypes.byref(count)):  # Not in pywin32.
        raise ctypes.WinError(ctypes.get_last_error())
    return count.value
