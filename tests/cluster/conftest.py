"""A real Ray cluster on the loopback interface, which contacts nothing outside itself."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

# Ray reads these when it is imported.
os.environ.update(
    # On any system this makes a node's address 127.0.0.1, and not what a probe of 8.8.8.8 finds.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    # Ray would otherwise report that its statistics are off.
    RAY_USAGE_STATS_REPORT_URL="",
    # Else the worker that starts first could finish alone.
    RAY_DATA_DEFAULT_WAIT_FOR_MIN_ACTORS_S="300",
    # Three nodes share one machine, which may be small.
    RAY_agent_register_timeout_ms="300000",
    RAY_worker_register_timeout_seconds="300",
)

from ray.cluster_utils import Cluster

# With no TPU declared, Ray does not look for one, nor ask Google's metadata server about it.
NODE = {"node_ip_address": "127.0.0.1", "num_gpus": 0}


class Machines:
    """Each has three CPUs: room for one worker of two, and for reading and writing."""

    def __init__(self):
        self._cluster = Cluster()

    @property
    def address(self):
        return self._cluster.address

    def start(self):
        self._add(num_cpus=0, include_dashboard=False)

    def add(self, **environment):
        return self._add(num_cpus=3, env_vars=environment)

    def kill(self, machine):
        self._cluster.remove_node(machine, allow_graceful=False)

    def stop(self):
        self._cluster.shutdown()

    def _add(self, **arguments):
        return self._cluster.add_node(**NODE, resources={"TPU": 0}, **arguments)


@pytest.fixture
def machines(monkeypatch):
    folder = Path(tempfile.mkdtemp(prefix="ray"))  # Short, since sockets go there.
    # Without this file Ray asks three clouds' metadata servers where it is, statistics or not.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("RAY_TMPDIR", str(folder))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("plugin")))
    started = Machines()
    try:
        started.start()
        yield started
    finally:
        started.stop()
        shutil.rmtree(folder, ignore_errors=True)
