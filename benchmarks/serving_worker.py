"""One way of serving one model, in a process of its own.

It opens the model, saves its outputs and reports. Then each line it reads asks for a turn: so many
callers, for so many seconds.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from benchmarks.catalog import MODELS
from benchmarks.feeds import Feeds
from benchmarks.processes import replying, requests
from benchmarks.runtimes import Run, open_epkit, open_onnxruntime, openvino_model

NewCaller: TypeAlias = Callable[[], Run]
"""Gives what one calling thread calls for each request."""


def _one_session(open_model: Callable[..., Run], path: Path, feeds: Feeds, cores: int) -> NewCaller:
    run = open_model(path, feeds, cores)
    return lambda: run


def _onnxruntime_on_callers_threads(path: Path, feeds: Feeds, cores: int) -> NewCaller:
    return _one_session(open_onnxruntime, path, feeds, 1)


def _openvino_for_throughput(path: Path, feeds: Feeds, cores: int) -> NewCaller:
    compiled = openvino_model(path, feeds, cores, hint="THROUGHPUT")

    def answer(request: Any) -> Sequence[Any]:
        request.start_async(feeds, share_inputs=True)
        request.wait()
        return [tensor.data for tensor in request.output_tensors]

    return lambda: partial(answer, compiled.create_infer_request())


SERVERS: dict[str, Callable[[Path, Feeds, int], NewCaller]] = {
    "epkit": partial(_one_session, open_epkit),
    "onnxruntime": partial(_one_session, open_onnxruntime),
    "onnxruntime, 1 thread": _onnxruntime_on_callers_threads,
    "openvino": _openvino_for_throughput,
}


def _keep_calling(run: Run, deadline: float) -> list[float]:
    latencies: list[float] = []
    while (start := time.perf_counter()) < deadline or not latencies:
        run()
        latencies.append(time.perf_counter() - start)
    return latencies


def _take_turn(callers: Sequence[Run], seconds: float) -> dict[str, Any]:
    with ThreadPoolExecutor(len(callers)) as threads:
        # One request each wakes the threads, and refills the caches after the others' turns.
        list(threads.map(partial(_keep_calling, deadline=0), callers))
        start = time.perf_counter()
        answered = list(threads.map(partial(_keep_calling, deadline=start + seconds), callers))
        elapsed = time.perf_counter() - start
    latencies = [latency for each in answered for latency in each]
    return {"rate": len(latencies) / elapsed, "latencies": latencies}


def main(server: str, name: str, cores: str, outputs_file: str) -> None:
    with replying() as reply:
        model = MODELS[name]
        new_caller = SERVERS[server](model.path, model.feeds(1), int(cores))
        callers = [new_caller()]
        np.savez(outputs_file, *callers[0]())
        reply("ready")
        for count, seconds in requests():
            callers += [new_caller() for _ in range(count - len(callers))]
            reply(_take_turn(callers[:count], seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
