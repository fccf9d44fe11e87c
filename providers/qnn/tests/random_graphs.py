"""Random chains of operators, since HTP's optimiser goes wrong only on combinations.

`python providers/qnn/tests/random_graphs.py FIRST LAST` tries a range of seeds.
"""

import math
import sys

import numpy as np
from qnn_testing import assert_agrees, model_of

SIZES = (1, 2, 3, 4, 8, 16, 17, 32, 64)
MAX_ELEMENTS = 16_384


class Chain:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.feeds, self.constants, self.lines = {}, {}, []
        self.shape = (MAX_ELEMENTS + 1,)
        while math.prod(self.shape) > MAX_ELEMENTS:
            self.shape = (*(self.pick(SIZES) for _ in range(self.pick((1, 2, 2, 3, 3)))), 8)
            self.shape = (*self.shape[:-1], self.pick((8, 17, 32, 64, 128)))
        self.head = self.floats(self.shape, fed=True)
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(4):
            self.pick([*steps, self.step_broadcast, self.step_broadcast, self.step_window])()

    def model(self):
        body = "\n".join([*self.lines, f"y = Identity({self.head})"])
        return model_of(body, self.feeds, self.constants, opset=23)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def tensor(self, array, fed=False):
        name = f"v{len(self.feeds) + len(self.constants)}"
        (self.feeds if fed else self.constants)[name] = np.asarray(array)
        return name

    def floats(self, shape, fed=False, scale=1.0):
        return self.tensor(self.random.standard_normal(shape, np.float32) * scale, fed)

    def apply(self, operator, *others, shape=None):
        result = f"t{len(self.lines)}"
        self.lines.append(f"{result} = {operator}({', '.join([self.head, *others])})")
        self.head, self.shape = result, tuple(self.shape if shape is None else shape)

    def axis(self):
        return self.pick(range(len(self.shape)))

    def resized(self, axis, size):
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def step_broadcast(self):
        shape = [self.pick((1, size, size)) for size in self.shape]
        self.apply(self.pick(("Add", "Mul", "Sub", "Max")), self.floats(shape, self.pick((0, 1))))

    def step_activation(self):
        self.apply(self.pick(("Relu", "Gelu", "Sigmoid", "Tanh", "HardSwish", "Softplus")))

    def step_normalization(self):
        if self.shape[-1] >= 8:
            operator = self.pick(("LayerNormalization", "RMSNormalization"))
            self.apply(f"{operator}<epsilon = 0.05>", self.floats(self.shape[-1:]))

    def step_softmax(self):
        self.apply(f"Softmax<axis = {self.axis()}>")

    def step_reduction(self):
        axis = self.axis()
        operator = self.pick(("ReduceMean", "ReduceMax", "ReduceSum"))
        self.apply(operator, self.tensor([axis]), shape=self.resized(axis, 1))

    def step_transpose(self):
        order = self.random.permutation(len(self.shape)).tolist()
        self.apply(f"Transpose<perm = {order}>", shape=[self.shape[axis] for axis in order])

    def step_reshape(self):
        axis, shape = self.axis(), self.shape
        shape = (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])
        shape = (1, *shape) if len(shape) < 2 else shape
        self.apply("Reshape", self.tensor(shape), shape=shape)

    def step_gather(self):
        axis, count = self.axis(), self.pick((1, 2, 5))
        indices = self.random.integers(-self.shape[axis], self.shape[axis], count)
        others = self.tensor(indices, self.pick((0, 1)))
        self.apply(f"Gather<axis = {axis}>", others, shape=self.resized(axis, count))

    def step_slice(self):
        axis, step = self.axis(), self.pick((1, 2, -1))
        start = self.pick(range(self.shape[axis]))
        count = len(range(self.shape[axis])[start::step])
        limits = [self.tensor([each]) for each in (start, step * 10**6, axis, step)]
        self.apply("Slice", *limits, shape=self.resized(axis, count))

    def step_concat(self):
        axis = self.axis()
        other = self.floats(self.resized(axis, 3), self.pick((0, 1)))
        self.apply(f"Concat<axis = {axis}>", other, shape=self.resized(axis, self.shape[axis] + 3))

    def step_product(self):
        *batch, rows, depth = self.shape
        columns, stacked = self.pick((8, 17, 32)), self.pick(([], [], batch))
        weights = self.floats((*stacked, depth, columns), bool(stacked), depth**-0.5)
        self.apply("MatMul", weights, shape=(*batch, rows, columns))

    def step_window(self):
        if len(self.shape) < 3:
            return
        channels, rank = self.shape[1], len(self.shape) - 2
        kernel = [self.pick((2, 3, 5)) for _ in range(rank)]
        before = [self.pick(range(size)) for size in kernel]
        after = [size - 1 - pad for size, pad in zip(kernel, before, strict=True)]
        strides = [self.pick((1, 1, 2)) for _ in kernel]
        settings = f"kernel_shape = {kernel}, pads = {before + after}, strides = {strides}"
        operator = self.pick(("Conv", "Conv", "MaxPool", "AveragePool"))
        sizes = (-(-size // step) for size, step in zip(self.shape[2:], strides, strict=True))
        self.shape = (*self.shape[:2], *sizes)
        if operator != "Conv":
            self.apply(f"{operator}<{settings}>")
            return
        group = self.pick((1, channels))
        shape = (channels, channels // group, *kernel)
        weights = self.floats(shape, scale=math.prod(shape[1:]) ** -0.5)
        self.apply(f"Conv<{settings}, group = {group}>", weights, self.floats([channels]))


def check(seed):
    chain = Chain(seed)
    assert_agrees(chain.model(), chain.feeds, tolerance=0.03)


if __name__ == "__main__":
    failures = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            check(seed)
        except Exception as error:
            failures += 1
            chain = Chain(seed)
            shapes = {name: each.shape for name, each in (chain.feeds | chain.constants).items()}
            print(seed, chain.lines, shapes, " ".join(str(error).split())[:200], flush=True)
    sys.exit(bool(failures))
