import json

import onnx
import pytest

from tests.processes.children import python
from tests.processes.forking import MODEL
from tests.systems import needs_fork


@pytest.fixture
def serve_from_a_pool(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")

    def serve(method):
        arguments = "-m", "tests.processes.pools", method, tmp_path / "model.onnx"
        return json.loads(python(*arguments, EPKIT_DIAGNOSTICS_DIR=str(tmp_path / "sockets")))

    return serve


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=needs_fork)])
def test_fresh_workers_open_the_device_for_themselves(serve_from_a_pool, method):
    assert serve_from_a_pool(method) == [["gpu+cpu", "gpu+cpu"], [[], []]]


@needs_fork
def test_forked_workers_say_that_they_lost_the_device_and_serve_without_it(serve_from_a_pool):
    providers, warned = serve_from_a_pool("fork")
    assert providers == ["cpu", "cpu"]
    for (warning,) in warned:
        assert "opened before this process was forked" in warning
        assert "started with `spawn`" in warning
