"""Providers that are nothing but a support table and a step list."""

import contextlib
import warnings

import numpy as np
import onnx

import epkit
import epkit_toolkit as toolkit
from core.tests.support import OpaqueMemory, OpaqueTensor, model, registered
from epkit import sdk


class Tabled:
    def __init__(self, table, **traits):
        self.table, self.traits, self.memory = table, traits, None
        self.graphs, self.compiled, self.loaded, self.log = [], [], [], []

    @sdk.hookimpl
    def epkit_describe(self):
        return sdk.Description(api_version=1, host_shape_arithmetic=True, **self.traits)

    @sdk.hookimpl
    def epkit_memory(self):
        return self.memory

    @sdk.hookimpl
    def epkit_capability(self, graph, nodes, settings):
        self.graphs.append(graph)
        static = self.traits.get("static_shapes", False)
        return self.table.claims(graph, nodes, fuse=settings.optimize, static_shapes=static)

    @sdk.hookimpl
    def epkit_compile(self, partition):
        self.compiled.append(
            toolkit.StepList(partition, self.table, memory=self.memory, state=self)
        )
        return self.compiled[-1]

    @sdk.hookimpl
    def epkit_load(self, data):
        self.loaded.append(toolkit.StepList.load(data, self.table, memory=self.memory, state=self))
        return self.loaded[-1]


class TabledDevice(Tabled):
    """Its kernels get tensors that numpy cannot read."""

    def __init__(self, table, **traits):
        super().__init__(table, **traits)
        self.memory, self.tensors, self.addresses = OpaqueMemory(self), {}, iter(range(10**9))
        self.before_download = lambda: None

    def tensor(self, array):
        tensor = OpaqueTensor(self, sdk.DataType.of(array.dtype), array.shape)
        tensor.data = array.tobytes()
        return tensor


@contextlib.contextmanager
def session_on(provider, source, opset=21, **arguments):
    if not isinstance(source, onnx.ModelProto):
        source = model(source, opset)
        source.opset_import.add(domain="com.microsoft", version=1)
    with (
        registered(tabled=provider),
        epkit.InferenceSession(source, providers=["tabled", "cpu"], **arguments) as session,
    ):
        yield session


def graph_of(source, opset=21):
    """The graph as a provider is shown it. Nobody has to be able to run it."""
    provider = Tabled(toolkit.SupportTable(opset=1))
    with (
        warnings.catch_warnings(action="ignore", category=epkit.errors.FallbackWarning),
        contextlib.suppress(epkit.errors.UnsupportedModel),
        session_on(provider, source, opset),
    ):
        pass
    return provider.graphs[0]


def noise(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)
