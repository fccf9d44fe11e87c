"""A session, as listeners are told about it."""

from __future__ import annotations

import dataclasses
from typing import Any

from epkit._api.options import SessionOptions
from epkit._runtime.context import SessionContext
from epkit._runtime.engine import Engine
from epkit._runtime.model import Model

_MAX_REFUSALS = 20


def describe_session(
    model: Model, engine: Engine, options: SessionOptions, context: SessionContext
) -> dict[str, Any]:
    """Opens no provider and takes no lock, so a listener can never hold the session up."""
    placement, statistics = engine.placement, context.statistics
    values = {
        each.name.lstrip("_"): getattr(options, each.name) for each in dataclasses.fields(options)
    }
    del values["providers"]  # Those that are in use follow.
    return {
        "model": model.name,
        "options": values | {"strict": context.strict, "weights": options._weights.names()},
        "providers": [
            {"name": each.name, "options": each.option_values(), "device": each.device.name}
            for each in engine.providers.opened()
        ],
        "placement": {
            "counts": placement.counts,
            "partitions": len(placement.partitions),
            "fallbacks": list(map(str, placement.fallbacks)),
            "refusals": [
                {"provider": group.provider, "reason": group.reason, "nodes": len(group.nodes)}
                for group in placement.refusals[:_MAX_REFUSALS]
            ],
        },
        "stats": {
            name: dataclasses.asdict(statistics.of(name)) for name in statistics.counters.copy()
        },
    }
