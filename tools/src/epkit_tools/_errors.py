"""The error that ends a command."""

from epkit.errors import Error


class UsageError(Error, ValueError):
    """An argument is wrong, or names something that cannot be used."""
