"""The stated limits on what a model may hold. docs/models.md lists them for users."""

MAX_NESTING = 24
"""Bodies within bodies and calls within functions, counted together."""

MAX_RANK = 64
"""As many axes as a numpy array can have."""

MAX_ELEMENTS = 2**48
"""The elements of one tensor, not counting axes of size zero. More could not be addressed."""

MAX_EXPANDED_NODES = 2_000_000
"""The nodes that calls to the model's own functions may stand for."""

SMALL_FOLD_BYTES = 256 << 10
"""A folded result may be larger than what it was computed from only up to this size."""

MAX_FOLD_BYTES = 256 << 20
"""Nothing is evaluated ahead of time whose inputs or outputs are larger."""

MAX_TOTAL_FOLD_BYTES = 1 << 30
"""All the results that are evaluated for one graph."""
