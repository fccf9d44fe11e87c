"""What providers need of the operating system, under the same names on each."""

from epkit_platform import (
    after_fork,
    architecture,
    library_name,
    narrow_path,
    usable_processors,
    user_cache_folder,
)

__all__ = [
    "after_fork",
    "architecture",
    "library_name",
    "narrow_path",
    "usable_processors",
    "user_cache_folder",
]
