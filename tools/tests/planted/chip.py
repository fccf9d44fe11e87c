"""A sound provider in numpy, of the kind that a chip's vendor writes, to plant bugs in.

It fuses, keeps tensors on a device, and serializes. Each decision is a small method, so that a
bug is a subclass that overrides one.
"""

import pickle
from dataclasses import dataclass

import numpy as np

import epkit_toolkit as toolkit
from epkit import sdk
from tools.tests.planted.kernels import Kernels
from tools.tests.planted.matchers import Matchers, step_of

_TYPES = (sdk.DataType.FLOAT, sdk.DataType.INT8, sdk.DataType.UINT8, sdk.DataType.INT32)
_FROM_THE_TOOLKIT = ("Gelu", "Swish", "LayerNormalization", "RMSNormalization")
_FIRST_OPSET = 13


class Tensor(sdk.DeviceTensor):
    """It does not tell its address."""

    def __init__(self, storage):
        self.storage = storage
        self.dtype, self.shape = sdk.DataType.of(storage.dtype), storage.shape


class Memory(sdk.DeviceMemory):
    def __init__(self, chip):
        self.chip = chip

    def allocate(self, dtype, shape):
        return Tensor(np.empty(shape, dtype.numpy))

    def upload(self, source, target):
        target.storage[...] = self.chip.staged(source)

    def download(self, source, target):
        target[...] = source.storage


@dataclass
class Program:
    chip: object
    inputs: list
    outputs: list
    steps: list
    constants: dict

    def __call__(self, inputs, context):
        if not self.chip.on_device:
            return self.chip.run(self, inputs)
        return [Tensor(each) for each in self.chip.run(self, [each.storage for each in inputs])]

    def serialize(self):
        return pickle.dumps((self.inputs, self.outputs, *self.chip.stored(self)))


@dataclass(eq=False, kw_only=True)
class Chip(Kernels, Matchers):
    """With `claims_groups`, it claims each fusion as a group. Else it fuses when it compiles.

    At a reduced `precision`, it rounds every float that a step gives to float16.
    """

    claims_groups: bool = False
    on_device: bool = False
    concurrent: bool = True
    precision: str = "model"

    @sdk.hookimpl
    def epkit_describe(self):
        return sdk.Description(api_version=1, concurrent=self.concurrent, precision=self.precision)

    @sdk.hookimpl
    def epkit_memory(self):
        return Memory(self) if self.on_device else None

    @sdk.hookimpl
    def epkit_capability(self, graph, nodes):
        if self.claims_groups:
            for group, step in self.fusions(graph):
                yield sdk.Claim(*group, tag=step)
        yield from (sdk.Claim(node) for node in nodes if self.supports(node))

    @sdk.hookimpl
    def epkit_compile(self, partition):
        if self.claims_groups:
            fusions = [(claim.nodes, claim.tag) for claim in partition.claims if claim.tag]
        else:
            fusions = list(self.fusions(partition))
        fused = {node for group, _ in fusions for node in group}
        steps = [step for _, step in fusions]
        steps += [step_of(node) for node in partition.nodes if node not in fused]
        values = (value for node in partition.nodes for value in node.reads())
        inputs = [value.name for value in partition.inputs]
        constants = {value.name: value.constant for value in values if value.is_constant}
        outputs = [value.name for value in partition.outputs]
        return Program(self, inputs, outputs, _in_order(steps, {*inputs, *constants}), constants)

    @sdk.hookimpl
    def epkit_load(self, data):
        return Program(self, *pickle.loads(data))

    def supports(self, node):
        tensors = [*node.inputs[:1], *node.writes()]
        return (
            not node.domain
            and hasattr(self, node.op_type)
            and len(node.outputs) == 1
            and all(value.dtype in _TYPES for value in tensors)
            and self.supports_attributes(node)
        )

    def supports_attributes(self, node):
        given = node.attributes
        match node.op_type:
            case "Conv":
                return node.inputs[0].rank == 4
            case "Gemm":
                return node.inputs[0].rank == node.inputs[1].rank == 2
            case "Pad":
                return node.input(3) is None and given["mode"] != "wrap" and node.version > 2
            case "QuantizeLinear" | "DequantizeLinear":
                return not given.get("block_size") and node.inputs[1].dtype is sdk.DataType.FLOAT
            case "Softmax" | "Clip":
                return node.version >= _FIRST_OPSET
            case "ReduceMean":
                return "axes" in given
        return node.inputs[0].dtype is sdk.DataType.FLOAT

    def fusions(self, graph):
        """Groups that do not overlap, each with its step."""
        found = [match for node in graph.nodes if (match := self.match(graph, node))]
        offers = toolkit.find_fusions(graph, lambda node: node.op in _FROM_THE_TOOLKIT)
        found += [(fusion.nodes, step_of(fusion.replacement)) for fusion in offers]
        taken = set()
        for group, step in found:
            if taken.isdisjoint(group) and all(map(self.supports, group)):
                taken.update(group)
                yield group, step

    def run(self, program, inputs):
        values = self.workspace(program)
        values.update(zip(program.inputs, inputs, strict=True))
        for step in program.steps:
            operands = [values.get(name) for name in step.inputs]
            with np.errstate(all="ignore"):
                result = self.rounded(np.asarray(self.execute(step, operands)))
            values.update(dict.fromkeys(step.outputs, result))
        return self.delivered(program, [values[name] for name in program.outputs])

    def workspace(self, program):
        return dict(program.constants)

    def execute(self, step, operands):
        return getattr(self, step.op)(*operands, **step.attributes)

    def rounded(self, array):
        if self.precision == "model" or array.dtype != np.float32:
            return array
        return array.astype(np.float16).astype(np.float32)

    def delivered(self, program, outputs):
        return [np.array(output, order="C") for output in outputs]

    def staged(self, source):
        return source.copy()

    def stored(self, program):
        return program.steps, program.constants


def _in_order(steps, known):
    ordered, known = [], {None, *known}
    for _ in range(len(steps)):
        step = next(each for each in steps if known.issuperset(each.inputs))
        steps.remove(step)
        ordered.append(step)
        known.update(step.outputs)
    return ordered
