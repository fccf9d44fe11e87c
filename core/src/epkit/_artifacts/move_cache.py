"""What the policy "fastest" chose, kept in the compile cache."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from epkit._artifacts.cache_folder import CacheFolder
from epkit._artifacts.container import Damaged, Writer, expecting_damage
from epkit._artifacts.keys import key_of, local_target_of
from epkit._artifacts.model_file import ModelFile
from epkit._artifacts.plan_format import encode_constraints
from epkit._planning.interface import Constraints
from epkit._planning.placement import Move
from epkit._plugins.provider_list import ProviderList

_KIND = "placement"


class CachedMoves:
    """The entry for one model on one list of providers. Any moves give right results.

    So the key leaves out what is dear to learn and does not change the times: external weights.
    """

    def __init__(
        self, cache: CacheFolder, file: ModelFile, constraints: Constraints, providers: ProviderList
    ) -> None:
        self._cache = cache
        self._subject = file.path or ""
        usable = list(filter(None, map(providers.get, providers.rivals)))
        self._names = [provider.name for provider in usable]
        self._key = key_of(
            _KIND,
            file.storage.digest(),
            encode_constraints(constraints),
            [list(providers.requests), list(map(local_target_of, usable))],
            [providers.settings.threads, os.cpu_count()],
        )

    def load(self) -> tuple[Move, ...] | None:
        entry = self._cache.open(self._key)
        if entry is None:
            return None
        try:
            with expecting_damage():
                moves = tuple(
                    Move(str(source), tuple(map(str, nodes)), str(reason))
                    for source, nodes, reason in entry.contents["moves"]
                )
        except Damaged as error:
            self._cache.log_unusable(self._key, error)
            return None
        finally:
            entry.close()
        self._cache.mark_used(self._key)
        return moves

    def save(self, moves: tuple[Move, ...]) -> None:
        def write(writer: Writer) -> dict[str, Any]:
            stored = [dataclasses.astuple(move) for move in moves]
            return {"subject": self._subject, "providers": self._names, "moves": stored}

        self._cache.save(self._key, _KIND, write)
