"""Helpers that most providers need. `__init__.pyi` lists them.

Each is imported at its first use, so a provider starts without loading those that it does not use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
