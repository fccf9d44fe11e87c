import time

import numpy as np
import onnx.parser
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import epkit
from epkit import sdk
from epkit.diagnostics import listen
from epkit_otel import OpenTelemetryListener

MODEL = """<ir_version: 10, opset_import: ["": 17]>
negate (float[2] x) => (float[2] y) { y = Neg(x) }"""
FEEDS = {"x": np.ones(2, np.float32)}


class Fragile:
    failure = None

    @sdk.hookimpl
    def epkit_capability(self, nodes):
        return map(sdk.Claim, nodes)

    @sdk.hookimpl
    def epkit_compile(self):
        def negate(inputs, context):
            if self.failure:
                raise self.failure
            return [-inputs[0]]

        return negate


@pytest.fixture
def fragile():
    provider = Fragile()
    epkit.register_provider("fragile", provider)
    yield provider
    epkit.unregister_provider("fragile")


@pytest.fixture
def session(fragile, tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "negate.onnx")
    with epkit.InferenceSession(tmp_path / "negate.onnx", None, ["fragile", "reference"]) as opened:
        yield opened


@pytest.fixture
def tracing():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


def test_runs_and_failovers_become_spans(fragile, session, tracing):
    provider, exporter = tracing
    with listen(OpenTelemetryListener(provider)):
        before = time.time_ns()
        session.run(None, FEEDS)
        after = time.time_ns()
        fragile.failure = epkit.DeviceLost("unplugged")
        with pytest.warns(epkit.FallbackWarning):
            session.run(None, FEEDS)

    first, failover, second = exporter.get_finished_spans()
    assert [span.name for span in (first, failover, second)] == [
        "epkit.run",
        "epkit.failover",
        "epkit.run",
    ]
    slack = 10**9  # The two clocks are read one after the other.
    assert before - slack < first.start_time < first.end_time < after + slack
    assert first.attributes["epkit.model"].endswith("negate.onnx")
    assert first.attributes["epkit.providers"] == ("fragile",)
    assert second.attributes["epkit.providers"] == ("reference",)
    assert second.status.is_ok
    assert (failover.attributes["epkit.provider"], failover.attributes["epkit.lost"]) == (
        "fragile",
        True,
    )
    assert "unplugged" in failover.status.description


def test_the_entry_point_uses_the_global_tracer_provider(fragile, session, tracing, monkeypatch):
    provider, exporter = tracing
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    fragile.failure = epkit.InvalidInput("bad index")
    with listen("otel"), pytest.raises(epkit.InvalidInput):
        session.run(None, FEEDS)
    (span,) = exporter.get_finished_spans()
    assert span.status.status_code is trace.StatusCode.ERROR
    assert "bad index" in span.status.description
