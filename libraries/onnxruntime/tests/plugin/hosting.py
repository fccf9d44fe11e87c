"""Opening and checking small models inside onnxruntime."""

import re
from pathlib import Path

import numpy as np
import pytest

from benchmarks.plugin_hosts import groups_of, open_inside, real_onnxruntime

ROOT = Path(__file__).parents[4]
THEIR_CPU = "CPUExecutionProvider"


def release():
    return tuple(map(int, real_onnxruntime().__version__.split(".")[:2]))


def needs_many_graphs():
    if release() < (1, 25):
        pytest.skip("this onnxruntime fuses nodes only once")


def unoptimized(severity=2):
    """Options with which onnxruntime offers the nodes as they were written."""
    options = real_onnxruntime().SessionOptions()
    options.graph_optimization_level = real_onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = severity
    return options


def inside(model, *names, severity=2, **with_options):
    source = model if isinstance(model, str) else model.SerializeToString()
    return open_inside(source, {name: {} for name in names} | with_options, unoptimized(severity))


def placed(groups):
    """By provider, its groups as text. All that onnxruntime's CPU provider has counts as one."""
    found = {}
    for provider, ops in groups if isinstance(groups, list) else groups_of(groups):
        found.setdefault(provider, []).append(ops)
    if THEIR_CPU in found:
        found[THEIR_CPU] = [[op for ops in found[THEIR_CPU] for op in ops]]
    return {name: sorted(" ".join(sorted(ops)) for ops in each) for name, each in found.items()}


def ran(provider):
    """The partitions that a test provider has compiled, in the form of `placed`."""
    return sorted(" ".join(sorted(n.op for n in each.nodes)) for each in provider.compiled)


def assert_same_as_alone(session, model, feeds):
    source = model if isinstance(model, str) else model.SerializeToString()
    alone = real_onnxruntime().InferenceSession(source, unoptimized(), [THEIR_CPU])
    for result, expected in zip(session.run(None, feeds), alone.run(None, feeds), strict=True):
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6, strict=True)
        else:
            np.testing.assert_array_equal(result, expected, strict=True)


def write_readme_provider(folder):
    """The README's provider, as a file with hooks."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (code,) = [block for block in blocks if "hookimpl" in block]
    path = folder / "rectifier.py"
    hooks = "".join(f"{name} = Rectifier().{name}\n" for name in re.findall(r"epkit_\w+", code))
    path.write_text(code.partition("epkit.register_provider")[0] + hooks)
    return path
