"""A provider's logger."""

from __future__ import annotations

import logging


def get_logger(provider: str) -> logging.Logger:
    """The standard logger `epkit.provider.<provider>`, for the name of the provider's entry point.

    Use it from any thread, a vendor library's included. Besides the application's handlers it feeds
    `epkit trace` and listeners, so guard costly messages with `isEnabledFor`, which knows of them.
    """
    return logging.getLogger(f"epkit.provider.{provider}")
