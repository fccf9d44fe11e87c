"""The policy "fastest": finding the partitions that are better left to the next providers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from epkit._planning.placement import Move, PartitionTiming, Placement
from epkit._plugins.provider_list import ProviderList
from epkit._runtime.model import Model
from epkit._runtime.plans import Plans
from epkit._runtime.signature import Request
from epkit._runtime.timing import Stopwatch, time_partitions
from epkit.errors import FallbackError, UnsupportedModel
from epkit_graph.support.interruptions import reraise_interruption

_SECONDS_FOR_A_RACE = 0.3
_MARGIN = 0.97
"""A placement must take at most this share of the best time so far, so that noise moves nothing."""
_NOBODY: frozenset[str] = frozenset()


class Search:
    """Compares placements of the whole model, provider by provider, on one request.

    A partition's time alone misses the fusions that its edges cut. So those times only rank the
    partitions, and whole runs decide how many of the best are kept.
    """

    def __init__(
        self, model: Model, providers: ProviderList, request: Request, stopwatch: Stopwatch
    ) -> None:
        self._model = model
        self._providers = providers
        self._request = request
        self._stopwatch = stopwatch
        # Not the plans that serve, so that no request waits for an executable's lock.
        self._best = Plans(model, providers, ())
        self._first_seconds: float | None = None
        self._best_seconds = 0.0

    def run(self) -> Plans:
        """The best plans, warm and the caller's to close."""
        try:
            for name in self._providers.rivals[:-1]:
                self._settle(name)
            self._best.ordinary(_NOBODY)
        except BaseException:
            self._best.lease.retire()
            raise
        whole = f"the model takes {_ms(self._best_seconds)}, not {_ms(self._first_seconds)}"
        moves = (Move(m.source, m.nodes, f"{m.reason}; {whole}") for m in self._best.moves)
        self._best.moves = tuple(moves)
        return self._best

    def _settle(self, provider: str) -> None:
        movable = self._movable(provider)
        ranked = sorted(movable, key=_gain, reverse=True)
        earlier = self._best.moves
        tried = {len(movable)}

        def wins(kept: int) -> bool:
            if kept in tried:
                return False
            tried.add(kept)
            leaving = set(ranked[kept:])
            return self._challenge(
                [*earlier, *(_move(each) for each in movable if each in leaving)]
            )

        best = len(movable)
        gainers = sum(_gain(timing) > 0 for timing in movable)
        for kept in (0, gainers):
            best = kept if wins(kept) else best
        step = gainers
        while step > 1:  # Close in on the best number, in ever smaller steps.
            step = (step + 1) // 2
            centre = min(best, gainers)
            nearby = (kept for kept in (centre - step, centre + step) if 0 <= kept <= gainers)
            best = next(filter(wins, nearby), best)

    def _movable(self, provider: str) -> list[PartitionTiming]:
        """The provider's partitions that the providers after it on the list can take."""
        request = self._request
        with self._best.variant(_NOBODY, request.variant) as plan:
            placement = plan.placement
        planner, graph = self._model.refine(
            self._providers, _NOBODY, request.variant, self._best.moves
        )
        timings = time_partitions(
            planner, graph, placement, request.inputs, self._stopwatch, [provider]
        )
        expected = {each.name for each in self._providers.opened() if self._providers.expects(each)}
        return [each for each in timings if each.rivals and expected.issuperset(each.rivals)]

    def _challenge(self, moves: Sequence[Move]) -> bool:
        """Race the placement with these moves against the best so far, and keep the winner."""
        variant = self._request.variant
        loser = challenger = Plans(self._model, self._providers, tuple(moves))
        try:
            with ExitStack() as borrowed:
                best = borrowed.enter_context(self._best.variant(_NOBODY, variant))
                other = borrowed.enter_context(challenger.variant(_NOBODY, variant))
                if not _fallbacks(other.placement) <= _fallbacks(best.placement):
                    return False
                best_seconds, seconds = self._stopwatch.race(
                    [best, other], self._request.inputs, _SECONDS_FOR_A_RACE
                )
            if seconds > _MARGIN * best_seconds:
                return False
            self._first_seconds, self._best_seconds = self._first_seconds or best_seconds, seconds
            loser, self._best = self._best, challenger
            return True
        except (FallbackError, UnsupportedModel):
            reraise_interruption()
            return False
        finally:
            loser.lease.retire()


def _gain(timing: PartitionTiming) -> float:
    return (timing.rival_seconds or 0.0) - timing.seconds


def _move(timing: PartitionTiming) -> Move:
    reason = (
        f"alone, with its copies, it takes {_ms(timing.seconds)} on {timing.provider} and "
        f"{_ms(timing.rival_seconds)} on {' and '.join(timing.rivals)}"
    )
    return Move(timing.provider, timing.nodes, reason)


def _fallbacks(placement: Placement) -> set[tuple[str, str]]:
    return {(fallback.kind, fallback.provider) for fallback in placement.fallbacks}


def _ms(seconds: float | None) -> str:
    return f"{1000 * (seconds or 0.0):.3f} ms"
