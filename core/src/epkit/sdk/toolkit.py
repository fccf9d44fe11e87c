"""Another name for `epkit_toolkit`, which the distribution `epkit-toolkit` installs."""

from typing import TYPE_CHECKING

import epkit_toolkit as _toolkit

if TYPE_CHECKING:
    from epkit_toolkit import *  # noqa: F403
else:
    __all__ = _toolkit.__all__
    __getattr__, __dir__ = _toolkit.__getattr__, _toolkit.__dir__
