"""Chains of views, fusions and layouts that nobody thought of, against onnxruntime."""

import os

import numpy as np
import pytest
from cpu_testing import assert_same, graph_model, run_onnxruntime
from cuda_testing import run_cuda
from onnx.helper import make_node

SEEDS = int(os.environ.get("EPKIT_TEST_SEEDS", "25"))


class RandomGraph:
    """Every tensor has rank 4. Each step adds an operator, mostly on the latest result."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants = [], {}
        self.shapes = {"x": tuple(self.pick([1, 2, 3, 4, 16]) for _ in range(4))}
        self.feeds = {"x": self.normal(*self.shapes["x"])}
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        for _ in range(8):
            names = list(self.shapes)
            x = names[-1] if self.random.random() < 0.8 else self.pick(names)
            self.pick(steps)(x, list(self.shapes[x]), self.pick(range(4)))
        self.outputs = sorted({self.nodes[-1].output[0], self.pick(self.nodes).output[0]})

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def node(self, op, inputs, shape, **attributes):
        names = []
        for each in inputs:
            if not isinstance(each, str):
                self.constants[f"c{len(self.constants)}"] = np.asarray(each)
            names.append(each if isinstance(each, str) else list(self.constants)[-1])
        self.nodes.append(make_node(op, names, [f"v{len(self.nodes)}"], **attributes))
        self.shapes[self.nodes[-1].output[0]] = tuple(shape)

    def add_activation(self, x, shape, axis):
        self.node(self.pick(["Relu", "Gelu", "Identity"]), [x], shape)

    def add_sum(self, x, shape, axis):
        alike = [name for name, other in self.shapes.items() if list(other) == shape]
        vector = self.normal(shape[axis], *[1] * (3 - axis))
        self.node("Add", [self.pick([vector, *alike]), x], shape)

    def add_transpose(self, x, shape, axis):
        perm = self.random.permutation(4).tolist()
        self.node("Transpose", [x], [shape[each] for each in perm], perm=perm)

    def add_reshape(self, x, shape, axis):
        shape = self.random.permutation(shape).tolist()
        self.node("Reshape", [x, shape], shape)

    def add_slice(self, x, shape, axis):
        start, step = self.pick(range(shape[axis])), self.pick([1, 2, -1])
        end = 99 if step > 0 else -99
        shape[axis] = len(range(shape[axis])[start:end:step])
        self.node("Slice", [x, [start], [end], [axis], [step]], shape)

    def add_gather(self, x, shape, axis):
        indices = self.random.integers(-shape[axis], shape[axis], self.pick([1, 4]))
        shape[axis] = len(indices)
        self.node("Gather", [x, indices], shape, axis=axis)

    def add_concat(self, x, shape, axis):
        shape[axis] *= 2
        self.node("Concat", [x, x], shape, axis=axis)

    def add_reduce(self, x, shape, axis):
        axes = sorted({axis, self.pick(range(4))})
        self.node("ReduceMean", [x, axes], [1 if at in axes else n for at, n in enumerate(shape)])

    def add_expand(self, x, shape, axis):
        shape = [4 if size == 1 else size for size in shape]
        self.node("Expand", [x, shape], shape)

    def add_softmax(self, x, shape, axis):
        self.node("Softmax", [x], shape, axis=axis)

    def add_matmul(self, x, shape, axis):
        columns, batch = self.pick([1, 3, 4]), self.pick([[], shape[1:2]])
        weights = self.normal(*batch, shape[3], columns) / shape[3]
        self.node("MatMul", [x, weights], [*shape[:3], columns])

    def add_convolution(self, x, shape, axis):
        groups, width = self.pick([1, shape[1]]), self.pick([1, 3])
        count = groups * self.pick([1, 4])
        filters = self.normal(count, shape[1] // groups, width, width) / shape[1]
        attributes = {"group": groups, "pads": [width // 2] * 4}
        self.node("Conv", [x, filters], [shape[0], count, *shape[2:]], **attributes)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_graph(seed):
    graph = RandomGraph(seed)
    model = graph_model(graph.nodes, graph.feeds, graph.constants, outputs=graph.outputs)
    assert_same(run_cuda(model, graph.feeds)[0], run_onnxruntime(model, graph.feeds), 1e-4)
