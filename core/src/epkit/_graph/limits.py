"""The stated limits on what a model may hold. docs/models.md lists them for users."""

MAX_NESTING = 24
"""Bodies within bodies and calls within functions, counted together."""

MAX_RANK = 64
"""As many axes as a numpy array can have."""

MAX_ELEMENTS = 2**48
"""The elements of one tensor, not counting axes of size zero. No address space holds more."""

MAX_EXPANDED_NODES = 2_000_000
"""The nodes that calls to the model's own functions may stand for."""

SMALL_FOLD_BYTES = 256 << 10
"""A folded result may be larger than what it was computed from only up to this size."""

MAX_FOLD_GROWTH_BYTES = 64 << 20
"""How much all such results together may add to a model."""

MAX_FOLD_BYTES = 256 << 20
"""Nothing is evaluated ahead of time whose inputs or outputs are larger."""
