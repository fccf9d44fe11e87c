from epkit.backend import *  # noqa: F403
