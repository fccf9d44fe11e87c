"""The common run, made cheap: host arrays into one host partition, without profiling.

A tiny model computes in a few microseconds, so every operation here shows. Whatever is unusual is
left to the engine's own `run`, which gives the same results.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, TypeAlias

from numpy import ndarray

from epkit._lease import Lease
from epkit._planning.compilation import Compiled
from epkit._planning.placement import Fallback
from epkit._planning.plan import Plan
from epkit._runtime.context import SessionContext
from epkit._runtime.execution import next_run_id
from epkit._runtime.results import check_outputs
from epkit._runtime.signature import Signature
from epkit._runtime.statistics import Outcome
from epkit.sdk import RunContext
from epkit_graph.support.interruptions import reraise_interruption

FastPath: TypeAlias = Callable[[Any, Any, bytearray | None], list[Any] | None]
"""Takes output names, feeds and a cancel flag. Gives `None` at once if it does not apply."""


def no_fast_path(output_names: Any, feeds: Any, cancel_flag: bytearray | None) -> None:
    return None


def make_fast_path(
    plan: Plan,
    failovers: tuple[Fallback, ...],
    signature: Signature,
    lease: Lease,
    engine_lease: Lease,
    session: SessionContext,
) -> FastPath:
    """It holds `lease`, which is the plan's, and serves until the engine's is retired."""
    if len(plan.steps) != 1:
        return no_fast_path
    (step,) = plan.steps
    compiled = step.action
    if (
        not isinstance(compiled, Compiled)
        or compiled.provider.memory is not None
        or step.outputs != plan.outputs
        or sorted(step.inputs) != list(range(plan.input_count))
    ):
        return no_fast_path

    provider, call = compiled.provider, compiled.call
    device_state, diagnostics = provider.device_state, session.diagnostics
    counters, thread = session.statistics.counters[provider.name], session.statistics.thread
    checks = [signature.inputs[plan.slots[slot].name] for slot in step.inputs]
    input_count, output_count = len(checks), len(step.outputs)
    dtypes, shapes = compiled.output_dtypes, compiled.checked_shapes
    all_names, position_of = signature.output_names, signature.positions
    outcome: Outcome = ((provider.name,), failovers, ())

    def pick(names: Any) -> list[int] | None:
        try:
            positions = (
                [position_of[name] for name in names] if type(names) in (list, tuple) else []
            )
        except (KeyError, TypeError):
            return None
        return positions if 0 < len(positions) == len(set(positions)) else None

    def fast_path(output_names: Any, feeds: Any, cancel_flag: bytearray | None) -> list[Any] | None:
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
                and (flags := array.flags).c_contiguous
                and flags.aligned
            ):
                array = check.accept(array)
            inputs.append(array)

        if cancel_flag is None:
            context = thread.context
        elif cancel_flag[0]:
            return None
        else:
            context = RunContext(cancel_flag=cancel_flag)
        run_id = context.run_id = next_run_id()
        with lease as is_open:
            if not is_open or engine_lease.retired or device_state.loss is not None:
                return None
            start = perf_counter_ns()
            try:
                outputs = call(inputs, context)
            except Exception as error:
                reraise_interruption()
                raise provider.blame(f"running {compiled.name}", error)  # noqa: B904 - sets the cause
            elapsed = perf_counter_ns() - start

        if type(outputs) is not list or len(outputs) != output_count:
            outputs = check_outputs(compiled, outputs)
        index = 0
        for output in outputs:
            if (
                type(output) is not ndarray
                or output.dtype is not dtypes[index]
                or output.shape != shapes[index]
            ):
                outputs = check_outputs(compiled, outputs)
                break
            index += 1  # noqa: SIM113 - `enumerate` costs more than the checks

        counters.runs += 1
        counters.nanoseconds += elapsed
        thread.last_run = (run_id, outcome)
        return outputs if positions is None else [outputs[position] for position in positions]

    return fast_path
