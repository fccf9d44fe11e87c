"""Exports epkit's runs and failovers as OpenTelemetry spans."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace

from epkit.sdk import events, hookimpl

__all__ = ["OpenTelemetryListener"]


class OpenTelemetryListener:
    """Sends to `tracer_provider`, or else to the one that the application has set globally."""

    def __init__(self, tracer_provider: trace.TracerProvider | None = None) -> None:
        self._tracer_provider = tracer_provider
        self._tracer = trace.get_tracer("epkit", tracer_provider=tracer_provider)
        self._models: dict[int | None, str] = {}

    @hookimpl
    def epkit_listen(self, control: events.ListenerControl) -> None:
        control.set_interest(events.Interest(profile=events.ProfileLevel.RUNS))
        control.request_rundown()  # To learn the models of sessions that exist already.

    @hookimpl
    def epkit_event(self, event: events.Event) -> None:
        match event:
            case events.SessionState():
                self._models[event.session] = event.description["model"]
            case events.SessionEnded():
                self._models.pop(event.session, None)
            case events.RunFinished():
                run = {"run_id": event.run_id, "providers": event.providers}
                self._export("run", event, run, event.duration_ns, event.error)
            case events.Failover(replayed=False):
                failover = {"provider": event.provider, "to": event.to, "lost": event.lost}
                self._export("failover", event, failover, error=event.cause)
            case events.Recovered(replayed=False):
                self._export("recovered", event, {"provider": event.provider})
            case events.EventsDropped():
                self._export("events_dropped", event, {"count": event.count})

    @hookimpl
    def epkit_unlisten(self) -> None:
        provider = self._tracer_provider or trace.get_tracer_provider()
        if hasattr(provider, "force_flush"):
            provider.force_flush()

    def _export(
        self,
        name: str,
        event: events.Event,
        fields: Mapping[str, Any],
        duration_ns: int = 0,
        error: str | None = None,
    ) -> None:
        attributes = {f"epkit.{key}": value for key, value in fields.items()}
        if event.session is not None:
            attributes["epkit.session"] = event.session
        if event.session in self._models:
            attributes["epkit.model"] = self._models[event.session]
        start = event.time_ns + time.time_ns() - time.perf_counter_ns()
        span = self._tracer.start_span(f"epkit.{name}", attributes=attributes, start_time=start)
        if error is not None:
            span.set_status(trace.StatusCode.ERROR, error)
        span.end(start + duration_ns)
