"""The conformance kit, which `epkit test` and the pytest plugin both run."""

from epkit_tools.conformance._case import Case, Example
from epkit_tools.conformance._catalog import cases
from epkit_tools.conformance._comparison import TOLERANCES, Tolerance, mismatch
from epkit_tools.conformance._operator_table import operator_table
from epkit_tools.conformance._results import Outcome, Report, Result
from epkit_tools.conformance._runner import Runner

__all__ = [
    "TOLERANCES",
    "Case",
    "Example",
    "Outcome",
    "Report",
    "Result",
    "Runner",
    "Tolerance",
    "cases",
    "mismatch",
    "operator_table",
]
