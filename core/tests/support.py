"""Providers and models for tests. Import them as `core.tests.support`."""

import contextlib
import itertools
import weakref
from collections import Counter

import numpy as np
import onnx.parser

import epkit
from epkit import sdk

KERNELS = {
    "Abs": np.abs,
    "Add": np.add,
    "Exp": np.exp,
    "Identity": np.copy,
    "Less": np.less,
    "MatMul": np.matmul,
    "Mul": np.multiply,
    "Neg": np.negative,
    "NonZero": lambda x: np.array(np.nonzero(x)),
    "Relu": lambda x: np.maximum(x, 0),
    "Reshape": lambda x, shape: x.reshape(shape).copy(),
    "Sub": np.subtract,
}


def model(text, opset=18):
    """A model from ONNX's text syntax, which may use the domain `test`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "test": 1]>'
    return onnx.parser.parse_model(f"{header}\n{text}")


def floats(*values):
    return np.array(values, np.float32)


class GeneralPath(epkit.RunOptions):
    """Run options that keep a run off the shortcut, which takes only the exact types it knows."""


@contextlib.contextmanager
def registered(**providers):
    """Have providers under these names for the length of a `with` block."""
    with contextlib.ExitStack() as cleanup:
        for name, provider in providers.items():
            epkit.register_provider(name, provider)
            cleanup.callback(epkit.unregister_provider, name)
        yield


class Host:
    """Computes with numpy, takes the operators `ops`, and keeps a log of what core asks of it.

    Attributes:
        before_run, before_compile: Called with the partition. Set them to raise or to wait.
    """

    def __init__(self, ops=None, *, kernels=None, **traits):
        self.kernels = KERNELS | (kernels or {})
        self.ops = set(self.kernels if ops is None else ops)
        self.traits = traits
        self.compiled = []
        self.log = []
        self.before_run = self.before_compile = lambda partition: None

    @property
    def counts(self):
        return Counter(self.log)

    def judge(self, graph, node):
        return sdk.Claim(node) if node.op in self.ops else sdk.Refusal(node, "no kernel")

    def answer(self, graph, nodes):
        return [self.judge(graph, node) for node in nodes]

    def compute(self, partition, inputs):
        for array in inputs:
            assert type(array) is np.ndarray
            assert array.flags.c_contiguous
            assert array.flags.aligned
            assert array.dtype.isnative
        values = dict(zip(partition.inputs, inputs, strict=True))
        for node in partition.nodes:
            arguments = [values.get(each, each.constant) for each in node.inputs]
            try:
                values[node.output()] = np.asarray(self.kernels[node.op](*arguments))
            except ValueError as error:
                raise sdk.InvalidInput(str(error), node=node.name) from None
        return [values[output] for output in partition.outputs]

    @sdk.hookimpl
    def epkit_describe(self):
        return sdk.Description(**{"api_version": 1, **self.traits})

    @sdk.hookimpl
    def epkit_open(self):
        self.log.append("open")
        return _Closable(self.log, "close state")

    @sdk.hookimpl
    def epkit_capability(self, graph, nodes):
        return self.answer(graph, nodes)

    @sdk.hookimpl
    def epkit_compile(self, partition):
        self.before_compile(partition)
        self.compiled.append(partition)
        return _Executable(self, partition)


class _Closable:
    def __init__(self, log, entry):
        self.log, self.entry, self.closed = log, entry, False

    def close(self):
        assert not self.closed
        self.closed = True
        self.log.append(self.entry)


class _Executable(_Closable):
    def __init__(self, provider, partition):
        super().__init__(provider.log, "close executable")
        self.provider, self.partition = provider, partition

    def __call__(self, inputs, context):
        self.provider.before_run(self.partition)
        assert not self.closed
        self.log.append("run")
        return self.provider.compute(self.partition, inputs)


class OpaqueTensor(sdk.DeviceTensor):
    """Bytes that numpy cannot see, and that only their own device will read."""

    def __init__(self, device, dtype, shape):
        self.device, self.dtype, self.shape, self.data = device, dtype, tuple(shape), None
        self.address = next(device.addresses)
        device.tensors[self.address] = self

    def read(self, device):
        assert device is self.device
        return np.frombuffer(self.data, self.dtype.numpy).reshape(self.shape).copy()

    def data_ptr(self):
        return self.address

    def __dlpack__(self, **arguments):
        return self  # Stands in for a capsule.

    def __dlpack_device__(self):
        return 12, id(self.device)  # 12 is DLPack's kind for devices that it does not know.


class OpaqueMemory(sdk.DeviceMemory):
    def __init__(self, device):
        self.device = device

    def allocate(self, dtype, shape):
        return OpaqueTensor(self.device, dtype, shape)

    def upload(self, source, target):
        assert source.flags.c_contiguous
        self.device.log.append("upload")
        target.data = source.tobytes()

    def download(self, source, target):
        self.device.before_download()
        self.device.log.append("download")
        target[...] = source.read(self.device)

    def synchronize(self):
        self.device.log.append("synchronize")

    def from_dlpack(self, tensor):
        return tensor.__dlpack__() if tensor.__dlpack_device__() == (12, id(self.device)) else None

    def from_pointer(self, address, dtype, shape):
        return self.device.tensors[address]


class Accelerator(Host):
    """Like an NPU: its memory is opaque, and unless told otherwise it needs static shapes."""

    def __init__(self, ops=None, **traits):
        super().__init__(ops, **{"static_shapes": True, **traits})
        self.tensors = weakref.WeakValueDictionary()
        self.addresses = itertools.count(4096, 4096)
        self.before_download = lambda: None

    def judge(self, graph, node):
        if node.op == "Reshape" and node.op in self.ops and self.traits["static_shapes"]:
            return sdk.Claim(node, constants=[node.inputs[1]])
        return super().judge(graph, node)

    def compute(self, partition, inputs):
        arrays = [tensor.read(self) for tensor in inputs]
        if self.traits["static_shapes"]:
            assert [array.shape for array in arrays] == [each.shape for each in partition.inputs]
            assert all(each.is_constant for claim in partition.claims for each in claim.constants)
        outputs = []
        for array in super().compute(partition, arrays):
            outputs.append(OpaqueTensor(self, sdk.DataType.of(array.dtype), array.shape))
            outputs[-1].data = array.tobytes()
        return outputs

    @sdk.hookimpl
    def epkit_devices(self):
        return [sdk.Device("test accelerator", kind="npu")]

    @sdk.hookimpl
    def epkit_memory(self):
        return OpaqueMemory(self)


class Flaky(Host):
    """Raises `fault` in each run, for as long as that is set."""

    def __init__(self, ops=None, **traits):
        super().__init__(ops, **traits)
        self.fault = None
        self.before_run = self._inject

    def _inject(self, partition):
        if (fault := self.fault) is not None:
            self.log.append("fault")
            raise fault("the injected fault")
