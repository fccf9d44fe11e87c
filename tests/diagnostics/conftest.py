import contextlib
import json
import logging
import os
import signal
import subprocess
import sys

import pytest

import epkit
from tests.diagnostics import support
from tests.systems import ON_WINDOWS


@pytest.fixture(autouse=True)
def socket_directory(tmp_path, monkeypatch):
    """Keeps the tests away from the user's real processes. Too long for a socket's address."""
    directory = tmp_path / ("sockets" * 16)
    monkeypatch.setenv("EPKIT_DIAGNOSTICS_DIR", str(directory))
    return directory


@pytest.fixture
def chip():
    yield support.register()
    for name in ("chip", "plain"):
        epkit.unregister_provider(name)
    for name in ("epkit", "epkit.provider", "epkit.provider.chip"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture
def session(chip):
    with support.open_session() as opened:
        yield opened


class Service:
    """A child process that runs `service.py`."""

    def __init__(self, root, log, environment):
        self._log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.diagnostics.service"],
                cwd=root,
                env={**os.environ, **environment},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                process_group=None if ON_WINDOWS else 0,
            )
        self.pid = self._answer()  # On Windows, a virtual environment's Python starts another.

    def __call__(self, *call):
        print(json.dumps(call), file=self.process.stdin, flush=True)
        return self._answer()

    def errors(self):
        return self._log.read_text("utf-8", "replace")

    def exit(self):
        self.process.stdin.close()
        assert self.process.wait(60) == 0, self.errors()

    def _answer(self):
        line = self.process.stdout.readline()
        assert line, self.errors()
        return json.loads(line)


@pytest.fixture
def start_service(request, tmp_path, socket_directory):
    started = []

    def start(**environment):
        log = tmp_path / f"service{len(started)}.log"
        started.append(Service(request.config.rootpath, log, environment))
        return started[-1]

    yield start
    for service in started:
        with service.process, contextlib.suppress(ProcessLookupError):
            if ON_WINDOWS:
                service.process.kill()
            elif service.process.returncode is None:
                os.killpg(service.pid, signal.SIGKILL)


@pytest.fixture
def service(start_service):
    return start_service()
