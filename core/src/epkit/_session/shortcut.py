"""The common run, made cheap: host arrays into one host partition, with nobody watching.

A tiny model computes in a few microseconds, so every operation here shows. Whatever is unusual is
left to the engine's own `run`, which gives the same results.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic_ns
from typing import Any, TypeAlias

from numpy import ndarray

from epkit._events import SessionDiagnostics
from epkit._lease import Lease
from epkit._planning.compilation import Compiled
from epkit._planning.placement import Fallback
from epkit._planning.plan import Plan
from epkit._session.execution import check_outputs, next_run_id
from epkit._session.options import RunOptions
from epkit._session.records import Ledger, Outcome
from epkit._session.signature import Signature
from epkit.sdk import RunContext
from epkit_graph.support.interruptions import reraise_interruption

Shortcut: TypeAlias = Callable[[Any, Any, Any], list[Any] | None]
"""Takes the arguments of `run`. Gives `None`, having done nothing, if it does not apply."""


def no_shortcut(output_names: Any, feeds: Any, options: Any) -> None:
    return None


def make_shortcut(
    plan: Plan,
    failovers: tuple[Fallback, ...],
    signature: Signature,
    lease: Lease,
    ledger: Ledger,
    diagnostics: SessionDiagnostics,
) -> Shortcut:
    if len(plan.steps) != 1:
        return no_shortcut
    (step,) = plan.steps
    compiled = step.action
    if (
        not isinstance(compiled, Compiled)
        or compiled.provider.memory is not None
        or step.outputs != plan.outputs
        or sorted(step.inputs) != list(range(plan.input_count))
    ):
        return no_shortcut

    provider, call = compiled.provider, compiled.call
    device_state, tally, thread = (
        provider.device_state,
        ledger.tallies[provider.name],
        ledger.thread,
    )
    checks = [signature.inputs[plan.slots[slot].name] for slot in step.inputs]
    input_count, output_count = len(checks), len(step.outputs)
    dtypes = compiled.output_dtypes
    all_names, position_of = signature.output_names, signature.positions
    outcome: Outcome = ((provider.name,), failovers, ())
    users = lease.users

    def pick(names: Any) -> list[int] | None:
        try:
            positions = (
                [position_of[name] for name in names] if type(names) in (list, tuple) else []
            )
        except (KeyError, TypeError):
            return None
        return positions if 0 < len(positions) == len(set(positions)) else None

    def shortcut(output_names: Any, feeds: Any, options: Any) -> list[Any] | None:
        if diagnostics.profiling or type(feeds) is not dict or len(feeds) != input_count:
            return None
        positions = None
        if output_names is not None and not (
            type(output_names) is list and output_names == all_names
        ):
            positions = pick(output_names)
            if positions is None:
                return None

        inputs = []
        for check in checks:
            array = feeds.get(check.name)
            if type(array) is not ndarray:
                return None
            if not (
                array.dtype is check.dtype
                and array.shape == check.last_shape
                and array.flags.carray
            ):
                array = check.accept(array)
            inputs.append(array)

        if options is None:
            context = thread.context
        elif type(options) is RunOptions and not (options.terminate or options._shrinks):
            context = RunContext(cancel_flag=options._cancel_flag)
        else:
            return None
        run_id = context.run_id = next_run_id()
        users.append(None)  # This is `lease.acquire()` and, below, `lease.release()`.
        try:
            if lease.retired or device_state.loss is not None:
                return None
            start = monotonic_ns()
            outputs = call(inputs, context)
            elapsed = monotonic_ns() - start
        except Exception as error:
            reraise_interruption()
            raise provider.blame(f"running {compiled.name}", error)  # noqa: B904 - it sets the cause
        finally:
            users.pop()
            if lease.retired:
                lease.retire()

        if type(outputs) is not list or len(outputs) != output_count:
            outputs = check_outputs(compiled, outputs)
        index = 0
        for output in outputs:
            if type(output) is not ndarray or output.dtype is not dtypes[index]:
                outputs = check_outputs(compiled, outputs)
                break
            index += 1  # noqa: SIM113 - `enumerate` costs more than the checks

        tally.runs += 1
        tally.nanoseconds += elapsed
        thread.last_run = (run_id, outcome)
        return outputs if positions is None else [outputs[position] for position in positions]

    return shortcut
