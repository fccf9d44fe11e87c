"""The process in which the tested providers live.

Each request names a file with the pickled call of a `Worker`'s method, which the result replaces.
"""

from __future__ import annotations

import pickle
import warnings
from pathlib import Path

import epkit
from epkit_tools._arguments import parse_providers
from epkit_tools._process import conversation
from epkit_tools._verify.sessions import Outcome, Providers, Values, observe, run_piece


class Worker:
    def __init__(self) -> None:
        self._providers: Providers = []

    def choose(self, texts: list[str]) -> str | None:
        """Take the providers as `-p` gives them. Returns the short name of the first."""
        self._providers = parse_providers(texts) or []
        return epkit.provider_status(self._providers[0][0]).name if self._providers else None

    def load(self, model: Path, options: epkit.SessionOptions) -> epkit.Placement:
        self._session = epkit.InferenceSession(
            model, options, self._providers, enable_fallback=False
        )
        return self._session.placement

    def run(self, feeds: Values) -> Outcome:
        return observe(self._session, feeds)

    def kernels(self, feeds: Values) -> list[tuple[str, ...]]:
        """The nodes of each kernel. Profiling may change how a run is done, so this is another."""
        with self._session.profile() as profile:
            self._session.run(None, feeds)
        return [total.nodes for total in profile.summary().nodes]

    def unload(self) -> None:
        self._session.close()

    def run_piece(self, model: Path, feeds: Values, implied: Providers) -> Outcome:
        return run_piece(model, self._providers or implied, feeds, optimize=True)


def main() -> None:
    worker = Worker()
    with conversation() as (requests, reply):
        for path in map(Path, requests):
            method, arguments = pickle.loads(path.read_bytes())
            error = None
            with warnings.catch_warnings(record=True) as caught:
                try:
                    path.write_bytes(pickle.dumps(getattr(worker, method)(*arguments)))
                except (epkit.Error, OSError, MemoryError) as failure:
                    error = str(failure) or type(failure).__name__
            reply({"error": error, "warnings": [str(each.message) for each in caught]})


if __name__ == "__main__":
    main()
