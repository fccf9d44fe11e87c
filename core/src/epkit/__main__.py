"""`python -m epkit`, which is the `epkit` command."""

import importlib.util
import runpy
import sys

if __name__ == "__main__":
    if importlib.util.find_spec("epkit_tools") is None:
        sys.exit("error: the command line is in epkit-tools, which is not installed")
    runpy.run_module("epkit_tools", run_name="__main__")
