"""Where the toolkit's C++ header is."""

from pathlib import Path


def get_include() -> str:
    """The folder to put on a compiler's include path, for `#include "epkit/gil.h"`."""
    return str(Path(__file__).with_name("include"))
