"""In random graphs of shape arithmetic, all that is inferred or folded is what a run computes."""

import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from epkit_graph.infer.refine import refine
from epkit_graph.load.model import load_model

OPSET = 18


class RandomGraph:
    """Grows by nodes that work on its sample inputs, and knows every value that they give."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.graph = helper.make_graph([], "g", [], [])
        self.values = {}
        for name in "xyz":
            shape = [rng.choice([0, 1, 1, 2, 2, 3, 4, 4, 6]) for _ in range(rng.randint(1, 3))]
            # Exporters reuse names for sizes that differ, so this does too.
            declared = [rng.choice([size, size, "n", "m", None]) for size in shape]
            self.graph.input.append(
                helper.make_tensor_value_info(name, TensorProto.FLOAT, declared)
            )
            self.values[name] = np.zeros(shape, np.float32)
        for _ in range(25):
            self.grow()

    def grow(self):
        rng, tensor = self.rng, self.pick(np.float32)
        axis = rng.randint(-2, 1)
        match rng.randrange(9):
            case 0:
                self.add(rng.choice(["Add", "MatMul"]), tensor, self.pick(np.float32))
            case 1:
                self.add("Concat", tensor, self.pick(np.float32), axis=axis)
            case 2:
                op = rng.choice(["Squeeze", "Unsqueeze", "ReduceSum"])
                self.add(op, tensor, self.constant([axis]))
            case 3:
                start, end = self.size(tensor), self.size(tensor)
                self.add("Slice", tensor, start, end, self.constant([axis]))
            case 4:
                self.add(rng.choice(["Expand", "Tile"]), tensor, self.sizes(tensor))
            case 5:
                self.add("ConstantOfShape", self.sizes(tensor))
            case _:
                self.add("Reshape", tensor, self.sizes(tensor))

    def sizes(self, tensor):
        parts = [self.size(tensor) for _ in range(self.rng.randint(1, 3))]
        return self.add("Concat", *parts, axis=0)

    def size(self, tensor):
        """A vector of one integer, most often a size of `tensor`."""
        rng = self.rng
        if rng.random() < 0.45:
            return self.constant([rng.choice([-1, -1, -1, 0, 1, 2, 3])])
        shape = self.add("Shape", rng.choice([tensor, tensor, self.pick(np.float32)]))
        size = self.add("Gather", shape, self.constant([rng.randint(-1, 1)]))
        match rng.randrange(8):
            case 0:
                return self.add(rng.choice(["Add", "Sub", "Mul"]), size, self.size(tensor))
            case 1:
                same = self.add("Equal", size, self.size(tensor))
                return self.add("Where", same, self.size(tensor), size)
            case 2:
                narrow = self.add(
                    "Cast", size, to=rng.choice([TensorProto.INT32, TensorProto.BOOL])
                )
                return self.add("Cast", narrow, to=TensorProto.INT64)
        return size

    def pick(self, dtype):
        return self.rng.choice([n for n, value in self.values.items() if value.dtype == dtype])

    def constant(self, value):
        name = f"v{len(self.values)}"
        self.values[name] = np.int64(value)
        self.graph.initializer.append(numpy_helper.from_array(self.values[name], name))
        return name

    def add(self, op, *inputs, **attributes):
        """The name of the result, or `None` if the node is not valid for the sample inputs."""
        if None in inputs or not is_valid(op, [self.values[name] for name in inputs]):
            return None
        name = f"v{len(self.values)}"
        node = helper.make_node(op, inputs, [name], **attributes)
        try:
            [result] = ReferenceEvaluator(node).run(None, self.values)
        except (ValueError, TypeError, IndexError, RuntimeError):
            return None
        if result.size > 5000:
            return None
        self.values[name] = result
        self.graph.node.append(node)
        self.graph.output.append(onnx.ValueInfoProto(name=name))
        return name


def is_valid(op, inputs):
    """Whether the specification allows what numpy would."""
    match op:
        case "Reshape":
            return inputs[1].min() >= -1
        case "Tile":
            return inputs[0].ndim == inputs[1].size
        case "Concat":
            return len({each.ndim for each in inputs}) == 1
        case "Gather":
            return inputs[0].size > 0
    return True


def check(seed):
    """Returns how many sizes were inferred and how many values folded."""
    sample = RandomGraph(seed)
    model = helper.make_model(sample.graph, opset_imports=[helper.make_opsetid("", OPSET)])
    inferred = folded = 0
    for value in refine(load_model(model).graph).outputs:
        actual = sample.values[value.name]
        assert value.dtype.numpy == actual.dtype
        if value.shape is not None:
            hidden = tuple(
                size if isinstance(dim, int) else dim
                for dim, size in zip(value.shape, actual.shape, strict=True)
            )
            assert value.shape == hidden, f"seed {seed}: {value.name} is {actual.shape}"
            inferred += sum(isinstance(dim, int) for dim in value.shape)
        if value.is_constant:
            np.testing.assert_array_equal(value.constant, actual, f"seed {seed}: {value.name}")
            folded += 1
    return inferred, folded


def test_inferred_sizes_and_folded_values_are_true():
    inferred, folded = np.sum([check(seed) for seed in range(100)], axis=0)
    assert inferred > 5000
    assert folded > 1000
