"""Checks that damaged node cases end in a result or an `epkit.Error`: `make fuzz`."""

import argparse
import collections
import random
import sys
import threading
import warnings

import numpy as np

import epkit
from epkit.errors import ProviderError
from epkit_tools.conformance import cases
from tests.fuzz.damage import can_be_damaged, damage
from tests.fuzz.workers import run_capped

ACCEPTABLE = ("result", "error", "not on cpu")
_LOOP_SECONDS = 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000, help="how many trials to make")
    parser.add_argument("--first", type=int, default=0, help="the first trial's number, its seed")
    parser.add_argument("--operator", action="append", help="damage only this operator's cases")
    parser.add_argument("--seconds", type=float, default=10, help="processor time for each trial")
    parser.add_argument("--memory", type=int, default=2048, help="MiB for a worker; 0 for no cap")
    parser.add_argument("--verbose", action="store_true", help="show every trial")
    arguments = parser.parse_args()

    groups = _cases_by_operator(arguments.operator)

    def prepare(index):
        # Operators take turns, since a few of them have most of the cases.
        number = arguments.first + index
        return damage(random.Random(number).choice(groups[number % len(groups)]), f"{number}")

    outcomes = collections.Counter()
    for index, outcome, detail in run_capped(
        lambda index: _attempt(prepare(index)),
        arguments.count,
        seconds=arguments.seconds,
        memory_bytes=arguments.memory << 20 or None,
    ):
        outcomes[outcome] += 1
        if outcome not in ACCEPTABLE or arguments.verbose:
            description = prepare(index).description
            print(
                f"{outcome}: {arguments.first + index}, {description}\n    {detail!a}", flush=True
            )
    tally = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    print(f"{arguments.count} damaged cases of {len(groups)} operators: {tally}")
    return 0 if outcomes.keys() <= set(ACCEPTABLE) else 1


def _cases_by_operator(operators):
    groups = collections.defaultdict(list)
    for case in cases():
        wanted = case.suite == "node" and (not operators or case.operator in operators)
        if wanted and can_be_damaged(case):
            groups[case.operator].append(case)
    return [groups[operator] for operator in sorted(groups)]


def _attempt(damaged):
    options, run_options = epkit.SessionOptions(), epkit.RunOptions()
    options.intra_op_num_threads = 2
    options.enable_compile_cache = False
    # A Loop that is told to run 2**62 times is right to take long, but must stop when asked.
    timer = threading.Timer(_LOOP_SECONDS, setattr, (run_options, "terminate", True))
    if any(node.op_type == "Loop" for node in damaged.model.graph.node):
        timer.start()
    try:
        with (
            warnings.catch_warnings(action="ignore", category=epkit.FallbackWarning),
            epkit.InferenceSession(damaged.model, options, providers=["cpu"]) as session,
        ):
            outputs = session.run(None, damaged.feeds, run_options)
            for promised, output in zip(session.get_outputs(), outputs, strict=True):
                if isinstance(output, np.ndarray) and not _fits(output.shape, promised.shape):
                    return "wrong shape", f"inferred {promised.shape}, computed {output.shape}"
            return "not on cpu" if "reference" in session.placement.counts else "result", ""
    except ProviderError as error:  # A foreign exception, in core's wrapping.
        return "exception", str(error)
    except epkit.Error as error:
        return "error", str(error)
    finally:
        timer.cancel()


def _fits(shape, promised):
    """Rewrites trust inferred shapes, so whatever succeeds must have them."""
    if not promised:  # An unknown rank is reported like a scalar.
        return True
    return len(shape) == len(promised) and all(
        size == dim for size, dim in zip(shape, promised, strict=True) if isinstance(dim, int)
    )


if __name__ == "__main__":
    sys.exit(main())
