"""A provider as one session has opened it: with options, a device and state of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from epkit._events import core_logger
from epkit._lease import Lease
from epkit._plugins import registry
from epkit._plugins.options import EMULATE, OTHERS, fields_of, parse_options, wants_emulation
from epkit._plugins.plugin import RESTART, Plugin, blame, guard
from epkit.errors import DeviceError, DeviceLost, DeviceRestarted, Error, ProviderError
from epkit.sdk import (
    Claim,
    Device,
    DeviceMemory,
    Executable,
    Graph,
    Node,
    Partition,
    Precision,
    Refusal,
    Settings,
    Unavailable,
    ValueType,
)
from epkit_graph.support.interruptions import reraise_interruption


class Provider:
    """The hooks of a plugin, with the session's arguments filled in and the answers checked.

    Attributes:
        lease: Keeps the state open for device tensors that outlive the session.
    """

    def __init__(self, plugin: Plugin, options: Any, device: Device, settings: Settings) -> None:
        self.name = plugin.name
        self.plugin = plugin
        self.description = plugin.description_for(options, device)
        self.options = options
        self.device = device
        self.device_state = plugin.state_of(device)
        self.device_state.survives_fork &= self.description.survives_fork
        self.precision: Precision = device.precision or self.description.precision
        self.settings = settings
        self.state: object = None
        self.state = self.call("epkit_open")
        self.lease = Lease(lambda: self.close_quietly(self.state))
        try:
            self.memory = self._open_memory()
        except BaseException:
            self.lease.retire()
            raise

    def call(self, hook: str, /, **arguments: object) -> Any:
        with self.guard(hook):
            return self.plugin.call(
                hook,
                options=self.options,
                device=self.device,
                settings=self.settings,
                state=self.state,
                **arguments,
            )

    def blame(self, doing: str, error: Exception) -> Error:
        """What to raise for an exception out of this provider. A lost device is remembered."""
        if isinstance(error, DeviceRestarted):
            self.plugin.note_restart(self.device, self.device_state, error.cause)
        elif isinstance(error, DeviceLost) and self.device_state.loss is None:
            self.device_state.loss = error.cause
        return blame(self.name, doing, error)

    @contextmanager
    def guard(self, doing: str) -> Iterator[None]:
        """Wraps code that uses the device. It raises at once if the device is lost."""
        self.check_device()
        try:
            yield
        except Exception as error:
            reraise_interruption()
            raise self.blame(doing, error)  # noqa: B904 - `blame` sets the cause

    def infer(self, node: Node) -> Sequence[ValueType | None] | None:
        answer: Sequence[ValueType | None] | None = self.plugin.call(
            "epkit_infer", node=node, state=self.state
        )
        if answer is not None and not (
            isinstance(answer, Sequence)
            and all(each is None or isinstance(each, ValueType) for each in answer)
        ):
            cause = "epkit_infer must give a sequence of types, or None"
            raise ProviderError(cause, node=node.name, provider=self.name)
        return answer

    def capability(self, graph: Graph, nodes: Sequence[Node]) -> list[Claim | Refusal]:
        lazy_answers = self.call("epkit_capability", graph=graph, nodes=tuple(nodes))
        with self.guard("epkit_capability"):
            answers = list(lazy_answers or ())
        for answer in answers:
            if not isinstance(answer, Claim | Refusal):
                cause = f"epkit_capability gave {answer!r}, which is neither a Claim nor a Refusal"
                raise ProviderError(cause, provider=self.name)
            named = answer.nodes if isinstance(answer, Claim) else (answer.node,)
            if not named or not all(isinstance(node, Node) for node in named):
                cause = f"a {type(answer).__name__} is made of nodes, and one was given {named!r}"
                raise ProviderError(cause, provider=self.name)
        return answers

    def decompose(self, node: Node) -> Graph | None:
        if not self.plugin.has("epkit_decompose"):
            return None
        body: Graph | None = self.call("epkit_decompose", node=node)
        if body is not None and (flaw := _flaw_in(body, node)):
            cause = f"its decomposition of {node.op} {flaw}"
            raise ProviderError(cause, node=node.origin or node.name, provider=self.name)
        return body

    def veto(self, partition: Partition) -> str | None:
        reason: str | None = self.call("epkit_veto", partition=partition)
        if reason is not None and not (isinstance(reason, str) and reason):
            cause = f"epkit_veto must give a reason as text, or None, and gave {reason!r}"
            raise ProviderError(cause, provider=self.name)
        return reason

    def compile(self, partition: Partition) -> Executable:
        return self._executable("epkit_compile", partition=partition)

    def load(self, data: memoryview) -> Executable:
        return self._executable("epkit_load", data=data)

    def offers_bytes(self, executable: Executable) -> bool:
        return self.plugin.has("epkit_load") and hasattr(executable, "serialize")

    def serialize(self, executable: Executable) -> list[memoryview] | None:
        """The buffers that `load` takes joined, or `None` if the executable offers none."""
        if not self.offers_bytes(executable):
            return None
        with self.guard("serialize()"):
            given = executable.serialize()  # type: ignore[attr-defined]
            buffers = given if isinstance(given, list | tuple) else [given]
            views = [memoryview(each) for each in buffers]
            return [each if each.c_contiguous else memoryview(each.tobytes()) for each in views]

    def check_device(self) -> None:
        if self.device_state.loss is not None:
            kind = DeviceRestarted if self.device_state.has_restarted else DeviceLost
            raise kind(self.device_state.loss, provider=self.name)

    def reopened(self) -> Provider:
        """The same provider with a new state, after its device has restarted."""
        return Provider(self.plugin, self.options, self.device, self.settings)

    def option_values(self) -> dict[str, Any]:
        """Every option's value, defaults included."""
        values: dict[str, Any] = {}
        for field in fields_of(self.plugin):
            value = getattr(self.options, field.name)
            values |= value if field.metadata.get(OTHERS) else {field.name: value}
        return (values | {EMULATE: True}) if self.device.emulated else values

    def close_quietly(self, resource: object) -> None:
        """Close something of the provider's. A failure is logged, so that the rest is closed."""
        self._call_quietly(resource, "close")

    def trim(self) -> None:
        """Ask for the working memory that no run is using to be given back."""
        self._call_quietly(self.state, "trim")

    def _call_quietly(self, resource: object, name: str) -> None:
        method = getattr(resource, name, None)
        if method is None or self.device_state.inherited:
            return
        try:
            with guard(self.name, f"{name}()"):
                method()
        except Error as error:
            reraise_interruption()
            core_logger.warning("%s", error)

    def _executable(self, hook: str, **arguments: object) -> Executable:
        executable: Executable = self.call(hook, **arguments)
        if not callable(executable):
            cause = f"{hook} gave {type(executable).__name__}, which cannot be called"
            raise ProviderError(cause, provider=self.name)
        return executable

    def _open_memory(self) -> DeviceMemory | None:
        memory = self.call("epkit_memory") if self.device.present else None
        if memory is None or isinstance(memory, DeviceMemory):
            return memory
        cause = f"epkit_memory gave {type(memory).__name__}, not a DeviceMemory"
        raise ProviderError(cause, provider=self.name)


def _flaw_in(body: object, node: Node) -> str | None:
    if not isinstance(body, Graph):
        return f"is a {type(body).__name__}, not a Graph"
    if len(body.outputs) != (count := len(list(node.writes()))):
        return f"has {len(body.outputs)} outputs, and the node has {count}"
    known = {*node.reads(), *(value for inner in body.nodes for value in inner.writes())}
    for value in (*(value for inner in body.nodes for value in inner.reads()), *body.outputs):
        if value not in known and not value.is_constant:
            return f"reads {value.name!r}, which is neither an input of the node nor computed"
    return None


def choose_device(
    plugin: Plugin,
    devices: Sequence[Device] | Unavailable,
    emulate: bool,
    ahead_of_time: bool = False,
) -> Device | Unavailable:
    """The device that a session would use. Ahead of time, one that is absent will do."""
    if isinstance(devices, Unavailable):
        return devices
    present = [device for device in devices if device.present]
    fitting = [device for device in present if device.emulated == emulate]
    for device in fitting:
        if plugin.loss_of(device) is None:
            return device
    absent = [device for device in devices if not device.present]
    if ahead_of_time and absent:
        return absent[0]
    if fitting:
        return Unavailable(f"its device is lost: {plugin.loss_of(fitting[0])}", RESTART)
    if emulate:
        return Unavailable("it has no emulated device", "leave out the option `emulate`")
    if present:
        return Unavailable("it has no real device", 'pass {"emulate": True} to use its emulator')
    return Unavailable(
        "its device is not present, and can only be compiled for",
        "use `epkit compile`, or run on a machine that has the device",
    )


def open_provider(
    name: str, given: Mapping[str, object], settings: Settings, ahead_of_time: bool = False
) -> Provider | Unavailable:
    """Load a provider and open its device, or say why not. Bad options are raised."""
    plugin = registry.load(name)
    if isinstance(plugin, Unavailable):
        return plugin
    options, emulate = parse_options(plugin, given), wants_emulation(plugin, given)
    device = choose_device(plugin, plugin.devices(options), emulate, ahead_of_time)
    if isinstance(device, Unavailable):
        return device
    if device.caveat:
        core_logger.warning("provider %r: %s", name, device.caveat)
    try:
        return Provider(plugin, options, device, settings)
    except DeviceError as error:
        return Unavailable(f"its device cannot be opened: {error.cause}", "run `epkit doctor`")
