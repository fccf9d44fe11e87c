"""The provider's logger."""

from epkit.sdk import get_logger

logger = get_logger("cuda")

logs_launches = False
"""Whether each run lists its kernels. `epkit_log` keeps it current."""
