"""`python -m epkit`, which is the `epkit` command."""

import importlib.util
import runpy
import sys

if importlib.util.find_spec("epkit_tools") is None:
    sys.exit("error: the command line is in the distribution epkit-tools, which is not installed")
runpy.run_module("epkit_tools", run_name="__main__")
