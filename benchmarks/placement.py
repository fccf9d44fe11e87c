"""What the policy "fastest" makes of a provider that only sometimes pays.

Fails if the result is over 10% slower than the best placement made by hand.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

import epkit
from benchmarks import report
from benchmarks.catalog import MODELS
from benchmarks.feeds import Feeds
from epkit import sdk

LIMIT = 1.10
_TURNS = 41
_PROVIDERS = ["picky", "cpu"]
_WIDTH = 1024


class Picky:
    """Takes Clip, which the CPU would fuse for free, and products with a diagonal matrix."""

    @sdk.hookimpl
    def epkit_capability(self, nodes: Sequence[sdk.Node]) -> Iterator[sdk.Claim]:
        for node in nodes:
            _, *constants = (value.constant if value else None for value in node.inputs)
            if any(constant is None for constant in constants):
                continue
            if node.op == "Clip" and len(constants) == 2:
                yield sdk.Claim(node, tag=(np.clip, constants))
            elif node.op == "MatMul" and (diagonal := _diagonal_of(constants[0])) is not None:
                yield sdk.Claim(node, tag=(np.multiply, [diagonal]))

    @sdk.hookimpl
    def epkit_compile(self, partition: sdk.Partition) -> sdk.Executable:
        def run(inputs: Sequence[sdk.Array], context: sdk.RunContext) -> list[sdk.Array]:
            values: dict[object, sdk.Array] = dict(zip(partition.inputs, inputs, strict=True))
            for claim in partition.claims:
                (node,) = claim.nodes
                assert isinstance(claim.tag, tuple)
                kernel, constants = claim.tag
                values[node.output()] = kernel(values[node.input(0)], *constants)
            return [values[output] for output in partition.outputs]

        return run


def _diagonal_of(matrix: sdk.Array | None) -> sdk.Array | None:
    if matrix is None or matrix.ndim != 2:
        return None
    diagonal = np.diagonal(matrix).copy()
    return diagonal if np.array_equal(np.diag(diagonal), matrix) else None


def _mixed_model() -> bytes:
    """Blocks of a narrow product, a Clip, a wide product and a product with a diagonal matrix."""
    rng = np.random.default_rng(0)
    constants = {
        "down": rng.normal(0, 0.03, (_WIDTH, 64)),
        "up": rng.normal(0, 0.1, (64, _WIDTH)),
        "diagonal": np.diag(rng.uniform(0.5, 1, _WIDTH)),
        "low": np.array(0),
        "high": np.array(6),
    }
    block = [("MatMul", "down"), ("Clip", "low", "high"), ("MatMul", "up"), ("MatMul", "diagonal")]
    nodes = [
        helper.make_node(op, [f"v{index}", *operands], [f"v{index + 1}"])
        for index, (op, *operands) in enumerate(block * 6)
    ]
    ends = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [64, _WIDTH])
        for name in ("v0", f"v{len(nodes)}")
    ]
    weights = [numpy_helper.from_array(a.astype(np.float32), name) for name, a in constants.items()]
    graph = helper.make_graph(nodes, "mixed", ends[:1], ends[1:], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    return bytes(model.SerializeToString())


def _median_times(runs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_TURNS):
        for name, run in runs.items():
            run()  # Brings its weights back into the processor's caches.
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def compare(title: str, model: str | bytes, inputs: Feeds) -> tuple[list[list[str]], float]:
    """A row for each placement, and the time of "fastest" over that of the best other one."""

    def options() -> epkit.SessionOptions:
        return epkit.SessionOptions(enable_compile_cache=False)

    measured, without_clip = options(), options()
    measured.placement_policy = "fastest"
    without_clip.exclude_nodes("picky", ops=["Clip"])
    sessions = {
        "CPU alone": epkit.InferenceSession(model, options(), ["cpu"]),
        "The list's order": epkit.InferenceSession(model, options(), _PROVIDERS),
        '"fastest"': epkit.InferenceSession(model, measured, _PROVIDERS),
    }
    if any(n.op != "Clip" and n.provider == "picky" for n in sessions['"fastest"'].placement.nodes):
        sessions["Clip excluded"] = epkit.InferenceSession(model, without_clip, _PROVIDERS)

    start = time.perf_counter()
    sessions['"fastest"'].run(None, inputs)
    sessions['"fastest"'].wait_for_placement()
    print(f"{title}: measuring took {time.perf_counter() - start:.1f} s", file=sys.stderr)

    times = _median_times({n: functools.partial(s.run, None, inputs) for n, s in sessions.items()})
    rows = []
    for name, session in sessions.items():
        kept = Counter(node.op for node in session.placement.nodes if node.provider == "picky")
        rows.append(
            [
                title,
                name,
                ", ".join(f"{count} {op}" for op, count in kept.items()) or "nothing",
                str(len(session.placement.partitions)),
                f"{times[name] / times['CPU alone']:.2f}",
            ]
        )
    return rows, times.pop('"fastest"') / min(times.values())


def main() -> int:
    argparse.ArgumentParser(prog="python -m benchmarks.placement", description=__doc__).parse_args()
    epkit.register_provider("picky", Picky())
    mobilenet = MODELS["mobilenetv2"]
    mixed_feeds = {"v0": np.random.default_rng(1).random((64, _WIDTH), np.float32)}
    results = [
        compare("MobileNetV2", str(mobilenet.path), mobilenet.feeds(1)),
        compare("Mixed", _mixed_model(), mixed_feeds),
    ]
    columns = ["Model", "Placement", "On the provider", "Partitions", "Time over the CPU's"]
    print(report.table(columns, [row for rows, _ in results for row in rows]))
    return int(any(ratio > LIMIT for _, ratio in results))


if __name__ == "__main__":
    sys.exit(main())
