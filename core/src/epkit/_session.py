"""Keeps the module names that appear in the pickles of epkit 0.1.0. Only `pickle` imports this."""

import sys

import epkit
from epkit._api import session

sys.modules[f"{__name__}.session"] = session
for _name in ("options", "records", "signature", "values"):
    sys.modules[f"{__name__}.{_name}"] = epkit
