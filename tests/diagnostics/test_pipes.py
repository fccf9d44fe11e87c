"""Who may use the channel on Windows. These tests create every pipe that they open."""

import os
from contextlib import closing

import pytest

from epkit.diagnostics import AttachError, attach
from epkit_diagnostics import _addresses as addresses
from tests.systems import ON_WINDOWS, not_on_wine, only_on_windows

pytestmark = only_on_windows

if ON_WINDOWS:
    import win32file
    import win32pipe
    import win32security

    from epkit_platform import _win32, channels
    from epkit_platform.channels._windows import _pipe_name

    STRANGER = win32security.ConvertStringSidToSid("S-1-5-21-1-2-3-4242")

PID = 4242


@pytest.fixture
def path(socket_directory):
    socket_directory.mkdir()
    return str(socket_directory / f"{PID}-{os.urandom(4).hex()}.pipe")


def spy_on(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(
        module, name, lambda *arguments: calls.append(arguments) or real(*arguments)
    )
    return calls


def test_the_pipe_belongs_to_this_user_and_admits_nobody_else(path):
    with closing(channels.Listener(path)), closing(channels.connect(path, 30)) as client:
        wanted = win32security.OWNER_SECURITY_INFORMATION | win32security.DACL_SECURITY_INFORMATION
        security = win32security.GetKernelObjectSecurity(client._pipe, wanted)
    entries = security.GetSecurityDescriptorDacl()
    assert entries.GetAceCount() == 1
    assert entries.GetAce(0)[-1] == security.GetSecurityDescriptorOwner() == _win32.this_user()


def test_remote_clients_squatting_and_impersonation_are_turned_off(path, monkeypatch):
    """Wine, with one computer and one user, can show only that the flags are passed."""
    pipes = spy_on(monkeypatch, win32pipe, "CreateNamedPipe")
    files = spy_on(monkeypatch, win32file, "CreateFile")
    with closing(channels.Listener(path)) as listener:
        channels.connect(path, 30).close()
        listener.accept().close()
    reject_remote_clients, quality_of_service, anonymous = 0x8, 0x1F0000, 0x100000
    assert [call[2] & reject_remote_clients for call in pipes] == [reject_remote_clients] * 2
    assert [call[1] & 0x80000 for call in pipes] == [0x80000, 0]  # FILE_FLAG_FIRST_PIPE_INSTANCE
    assert [call[5] & quality_of_service for call in files] == [anonymous]
    assert not any(call[-1].bInheritHandle for call in pipes)


@not_on_wine("Wine keeps a pipe's access list, but does not enforce it")
def test_a_pipe_for_another_user_cannot_be_opened(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_win32, "this_user", lambda: STRANGER)
        only_the_stranger = _win32.only_this_user()
    monkeypatch.setattr(_win32, "only_this_user", lambda: only_the_stranger)
    with closing(channels.Listener(path)), pytest.raises(AttachError, match="cannot be reached"):
        attach(PID)


def test_a_client_says_nothing_to_a_pipe_that_another_user_owns(path, monkeypatch):
    with closing(channels.Listener(path)) as listener:
        monkeypatch.setattr(_win32, "this_user", lambda: STRANGER)
        with pytest.raises(AttachError, match="belongs to another user"):
            attach(PID)
        monkeypatch.undo()
        with closing(listener.accept()) as connection:
            assert connection.receive(100, 30) == b""


@not_on_wine("Wine ignores FILE_FLAG_FIRST_PIPE_INSTANCE")
def test_a_listener_does_not_join_a_pipe_that_is_there_already(path):
    duplex, unlimited = win32pipe.PIPE_ACCESS_DUPLEX, win32pipe.PIPE_UNLIMITED_INSTANCES
    earlier = win32pipe.CreateNamedPipe(_pipe_name(path), duplex, 0, unlimited, 0, 0, 0, None)
    with closing(earlier), pytest.raises(PermissionError):
        channels.Listener(path)
    assert addresses.addresses_in(os.path.dirname(path)) == []


def test_a_file_that_has_outlived_its_pipe_is_removed(path):
    open(path, "wb").close()
    with pytest.raises(AttachError, match="cannot be traced"):
        attach(PID)
    assert not os.path.exists(path)
