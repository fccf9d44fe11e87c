"""Votes on the NPU's clocks and latencies. Each mode asks for what it does in onnxruntime."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from epkit.sdk import InvalidOption
from epkit_qnn import _native
from epkit_qnn._chips import Chip
from epkit_qnn._contexts import RESTARTED
from epkit_qnn._log import explain, logger
from epkit_qnn._options import MAX_LATENCY_US

_PERFORMANCE, _POWER_SAVING = 0x10, 0x4
_BURST_POLLING_US = 9999
_FIRST_TO_POLL = 69

# From the least demanding: the voltage corner, the microseconds that waking up may take, whether
# the NPU may scale its clocks, and with what aim.
_CLOCKS = {
    "default": None,
    "extreme_power_saver": (0x10, 1000, True, _POWER_SAVING),
    "low_power_saver": (0x30, 1000, True, _PERFORMANCE),
    "power_saver": (0x40, 1000, True, _PERFORMANCE),
    "high_power_saver": (0x50, 1000, True, _PERFORMANCE),
    "low_balanced": (0x60, 1000, True, _PERFORMANCE),
    "balanced": (0x70, 1000, True, _PERFORMANCE),
    "high_performance": (0x80, 100, False, _PERFORMANCE),
    "sustained_high_performance": (0xA0, 40, False, _PERFORMANCE),
    "burst": (0xA0, 40, False, _PERFORMANCE),
}


class Vote(NamedTuple):
    """A performance mode, and RPC's control latency. The defaults ask for nothing."""

    mode: str = "default"
    latency_us: int = 0


def votes_of_run(config: Mapping[str, str], standing: Vote) -> tuple[Vote, Vote]:
    """What a run's config entries make of the session's vote, during the run and after it."""

    def mode(key: str, otherwise: str) -> str:
        if (chosen := config.get(key, otherwise).lower()) not in _CLOCKS:
            raise InvalidOption(f"{key} is one of {', '.join(_CLOCKS)}, not {config[key]!r}")
        return chosen

    latency = config.get("qnn.rpc_control_latency", str(standing.latency_us))
    if not (latency.isdecimal() and len(latency) <= 10 and int(latency) <= MAX_LATENCY_US):
        raise InvalidOption(f"qnn.rpc_control_latency is in microseconds, and not {latency!r}")
    during = mode("qnn.perf_mode", mode("qnn.htp_perf_mode", standing.mode))
    after = mode("qnn.htp_perf_mode_post_run", standing.mode)
    return Vote(during, int(latency)), standing._replace(mode=after)


class Ballot:
    """All the votes on one NPU, of which the most demanding holds.

    They are counted here, since polling and the latency are settings of the whole process.
    """

    def __init__(self, backend: _native.Backend, device_id: int, chip: Chip) -> None:
        self._backend = backend
        self._device_id = device_id
        self._can_poll = chip.architecture >= _FIRST_TO_POLL
        self._standing: dict[object, Vote] = {}
        self._running: list[tuple[object, Vote]] = []
        self._result = Vote()
        self._client: _native.PowerClient | None = None
        self._is_abandoned = False
        self._lock = threading.RLock()  # A garbage collection may close a session meanwhile.

    def cast(self, voter: object, vote: Vote) -> None:
        """Replace the voter's standing vote."""
        with self._lock:
            self._standing[voter] = vote
            if vote == Vote():
                del self._standing[voter]
            self._count()

    @contextlib.contextmanager
    def overriding(self, voter: object, vote: Vote) -> Iterator[None]:
        """Count this in place of the voter's standing vote, for the length of the block."""
        try:
            with self._lock:
                self._running.append((voter, vote))
                self._count()
            yield
        finally:
            with self._lock:
                self._running.remove((voter, vote))
                self._count()

    def abandon(self) -> None:
        with self._lock:
            self._is_abandoned = True
            if self._client is not None:
                self._client.abandon()

    def _count(self) -> None:
        overridden = {voter for voter, _ in self._running}
        votes = [vote for voter, vote in self._standing.copy().items() if voter not in overridden]
        votes += [vote for _, vote in self._running]
        result = Vote(
            max((vote.mode for vote in votes), key=list(_CLOCKS).index, default="default"),
            min((vote.latency_us for vote in votes if vote.latency_us), default=0),
        )
        if result == self._result or self._is_abandoned:
            return
        before, self._result = self._result, result
        try:
            self._change(before, result)
        except _native.Failure as failure:
            if failure.args[1] in RESTARTED:
                raise
            logger.warning("the NPU refuses the vote %r: %s", result.mode, explain(failure))

    def _change(self, before: Vote, after: Vote) -> None:
        self._client = self._client or _native.PowerClient(self._backend, self._device_id)
        if after.mode != before.mode and (clocks := _CLOCKS[after.mode]):
            self._client.set_clocks(*clocks)
        if after.latency_us != before.latency_us:
            self._client.set_control_latency(after.latency_us)
        if self._can_poll and (after.mode == "burst") != (before.mode == "burst"):
            self._client.set_polling(_BURST_POLLING_US if after.mode == "burst" else 0)
        if after.mode == "default" and (before.mode != "default" or not after.latency_us):
            self._client = None  # Only the end of a client withdraws its vote on the clocks.
            if after.latency_us:
                self._change(Vote(), after)
