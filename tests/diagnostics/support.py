"""Two small providers and the models that they run."""

import ctypes
import logging
import sys
import time

import numpy as np
import onnx
from onnx import helper

import epkit
from epkit import sdk

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)
FEEDS = {"x": X}
KERNELS = {"Relu": lambda x: np.maximum(x, 0), "Neg": np.negative, "Abs": np.abs, "Tanh": np.tanh}


def chain(ops=("Relu", "Neg", "Abs", "Tanh"), names=None):
    names = names or [f"{op.lower()}{index}" for index, op in enumerate(ops)]
    values = ["x", *(f"after {name}" for name in names[:-1]), "y"]
    nodes = [
        helper.make_node(op, [values[index]], [values[index + 1]], name=name)
        for index, (op, name) in enumerate(zip(ops, names, strict=True))
    ]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 4]) for name in "xy")
    graph = helper.make_graph(nodes, "chain", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def open_session(model=None, options=None):
    return epkit.InferenceSession(model or chain(), options, ["chip", "plain"])


class Plain:
    """Runs on the host, and reports no kernels."""

    @sdk.hookimpl
    def epkit_describe(self):
        return sdk.Description(api_version=1, concurrent=True, listed=False)

    @sdk.hookimpl
    def epkit_capability(self, nodes):
        return [sdk.Claim(node) for node in nodes]

    @sdk.hookimpl
    def epkit_compile(self, partition):
        return lambda inputs, context: [compute(partition, inputs[0])]


def compute(partition, x):
    for node in partition.nodes:
        x = KERNELS[node.op](x)
    return x


class Buffer(sdk.DeviceTensor):
    def __init__(self, array):
        self.array, self.dtype, self.shape = array, sdk.DataType.of(array.dtype), array.shape


class Memory(sdk.DeviceMemory):
    def allocate(self, dtype, shape):
        return Buffer(np.empty(shape, dtype.numpy))

    def upload(self, source, target):
        target.array[...] = source

    def download(self, source, target):
        target[...] = source.array


def on_a_native_thread(function):
    start = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: function())
    if sys.platform == "win32":
        kernel32 = ctypes.WinDLL("kernel32")
        thread = kernel32.CreateThread(None, None, start, None, 0, None)
        assert kernel32.WaitForSingleObject(thread, -1) == 0
        kernel32.CloseHandle(thread)
    else:
        libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
        assert libc.pthread_create(ctypes.byref(thread), None, start, None) == 0
        libc.pthread_join(thread, None)


class Chip:
    """Has device memory, fuses each partition into one kernel, and wraps a vendor's library."""

    def __init__(self):
        self.log_levels = []
        self.profile_levels = []
        self.failure = None
        self.details = {}

    def vendor_log(self, level, message):
        """Like a vendor's library: filter by the level it was last given, on a native thread."""
        if level < self.log_levels[-1]:
            return
        on_a_native_thread(lambda: sdk.get_logger("chip").log(level, message))

    @sdk.hookimpl
    def epkit_describe(self):
        return sdk.Description(api_version=1, concurrent=True, listed=False)

    @sdk.hookimpl
    def epkit_memory(self):
        return Memory()

    @sdk.hookimpl
    def epkit_log(self, level):
        self.log_levels.append(level)

    @sdk.hookimpl
    def epkit_profile(self, level):
        self.profile_levels.append(level)

    @sdk.hookimpl
    def epkit_capability(self, nodes):
        for node in nodes:
            taken = node.op in ("Relu", "Neg")
            yield sdk.Claim(node) if taken else sdk.Refusal(node, f"it has no {node.op} unit")

    @sdk.hookimpl
    def epkit_compile(self, partition):
        names = [node.name for node in partition.nodes]

        def execute(inputs, context):
            if self.failure is not None:
                raise self.failure
            self.vendor_log(logging.DEBUG, "queue 3 is stalled")
            start = time.perf_counter_ns()
            result = Buffer(compute(partition, inputs[0].array))
            tensors = [(result.dtype, list(result.shape))]
            duration = time.perf_counter_ns() - start
            context.record(
                sdk.Span("fused", start, duration, names, tensors, tensors, self.details)
            )
            return [result]

        return execute


def register():
    chip = Chip()
    epkit.register_provider("chip", chip)
    epkit.register_provider("plain", Plain())
    return chip


class Recorder:
    """A listener that keeps its events."""

    def __init__(self, interest=None):
        self.interest = interest
        self.events = []

    @sdk.hookimpl
    def epkit_listen(self, control):
        self.control = control
        if self.interest is not None:
            control.set_interest(self.interest)

    @sdk.hookimpl
    def epkit_event(self, event):
        self.events.append(event)

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


def named(events, name):
    return [event for event in events if event["name"] == name]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result
