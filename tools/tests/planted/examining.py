"""Putting cases to a chip as `epkit test` does, but in this process."""

import contextlib
import functools

from core.tests.support import registered
from epkit_tools.conformance import Outcome, cases
from epkit_tools.conformance._examiner import Examiner
from epkit_tools.conformance._subjects import subjects_for
from epkit_tools.conformance._worker import answer


@functools.cache
def default_cases():
    return {case.name: case for case in cases()}


def outcomes_of(chip, names):
    """The outcome and the detail of each of these cases of the default run."""
    with registered(chip=chip), contextlib.closing(Examiner("chip", {})) as examiner:

        @functools.cache
        def examine(name):
            subjects = subjects_for(name, lambda case: examine(case.name)[0] is Outcome.PASSED)
            reply = answer(examiner, None, default_cases(), {"case": name, "subjects": subjects})
            return reply["outcome"], reply["detail"]

        return {name: examine(name) for name in names}
