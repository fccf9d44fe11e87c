"""The process in which the tested provider lives.

The first request names the provider and the oracle. Each later one names a case, and gets its
outcome.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from epkit.errors import Error
from epkit_tools._process import conversation
from epkit_tools.conformance._case import Case
from epkit_tools.conformance._catalog import cases
from epkit_tools.conformance._examiner import Examiner, device_title
from epkit_tools.conformance._graphs.case import GraphCase, graph_case, seed_of
from epkit_tools.conformance._graphs.examination import examine_graph
from epkit_tools.conformance._graphs.oracle import OnnxRuntime
from epkit_tools.conformance._hosted import HostedExaminer
from epkit_tools.conformance._results import NotPassed, Outcome
from epkit_tools.conformance._rules import RULES, check_rule


def main() -> None:
    with conversation() as (requests, reply):
        first = next(requests)
        try:
            oracle = OnnxRuntime() if first["oracle"] else None
            examiner = Examiner(first["provider"], first["options"])
            hosted = HostedExaminer(examiner, first["options"]) if first["inside"] else None
        except Error as error:
            reply({"error": str(error)})
            return
        by_name = {case.name: case for case in cases()}
        path = examiner.known_failures_path()
        device = device_title(examiner.device) + (", inside onnxruntime" if hosted else "")
        reply({"device": device, "known_failures": path and str(path)})
        for request in requests:
            reply(answer(examiner, oracle, by_name, request, hosted))


def answer(
    examiner: Examiner,
    oracle: OnnxRuntime | None,
    by_name: Mapping[str, Case],
    request: Any,
    hosted: HostedExaminer | None = None,
) -> dict[str, Any]:
    name, note = request["case"], ""
    seed = seed_of(name)
    case = by_name[name] if seed is None else graph_case(seed)
    try:
        if hosted is not None:
            hosted.examine(case)
        elif name in RULES:
            check_rule(name, examiner, [by_name[subject] for subject in request["subjects"]])
        elif isinstance(case, GraphCase):
            note = examine_graph(examiner, case, oracle)
        else:
            examiner.examine(case)
    except NotPassed as failure:
        return {"outcome": failure.outcome, "detail": failure.detail, "spent": examiner.is_spent()}
    return {"outcome": Outcome.PASSED, "detail": note, "spent": False}


if __name__ == "__main__":
    main()
