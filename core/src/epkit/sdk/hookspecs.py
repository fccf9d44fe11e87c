"""The provider contract.

A provider is a module, or any object, whose functions are marked with `@hookimpl` and named after
the hooks below. It is found through the entry-point group `epkit.providers`. Only
`epkit_capability` and `epkit_compile` are required, and an implementation takes just the arguments
it wants, by name, so hooks can gain arguments without breaking anyone.

The four main hooks come first: capability, compile, profile and log. Hooks only plan and observe.
A run calls no hook: it calls the executables directly.

Several hooks share these arguments:

- `options`: an instance of `Description.options`, validated by core; `None` if there is none.
- `device`: the `Device` chosen for the session.
- `settings`: the session's `Settings`.
- `state`: what `epkit_open` returned for the session; `None` without that hook.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pluggy

from epkit.sdk._description import Description, Device, Settings, Unavailable
from epkit.sdk._execution import DeviceMemory, Executable, ProfileLevel
from epkit.sdk._placement import Claim, Partition, Refusal
from epkit_graph.ir.graph import Graph, Node
from epkit_graph.ir.types import ValueType

hookspec = pluggy.HookspecMarker("epkit")
hookimpl = pluggy.HookimplMarker("epkit")


@hookspec
def epkit_capability(
    graph: Graph,
    nodes: Sequence[Node],
    options: Any,
    device: Device,
    state: Any,
    settings: Settings,
) -> Iterable[Claim | Refusal]:
    """Claim or refuse `nodes`, which are those of `graph` that no earlier provider took.

    A node that is not mentioned counts as refused, without a reason. A claim that includes a node
    not on offer is dropped, and of claims that overlap the first counts; the placement says which
    groups were dropped, and why. Core groups the claims into partitions, so cycles are not the
    provider's concern.

    To claim a node with bodies is to claim everything inside them. A provider that refuses such a
    node, or a function, is offered the bodies, so one node may be asked about several times.

    A provider with `static_shapes` is first asked with the model's own, possibly symbolic, shapes,
    and should claim what it expects to take. It is asked again for each set of concrete shapes.
    """
    raise NotImplementedError


@hookspec
def epkit_compile(
    partition: Partition, options: Any, device: Device, settings: Settings, state: Any
) -> Executable:
    """Turn a partition into something to call.

    Raise `CompileError` to hand its nodes to the next provider, and `InvalidModel` if they break
    the specification. A `DeviceError` fails over, as it does in a run. When compiling ahead of
    time, `device.present` may be false: the executable is then only asked to `serialize()`.
    """
    raise NotImplementedError


@hookspec
def epkit_profile(level: ProfileLevel, state: Any) -> None:
    """The session's profiling level changed. May come from any thread, also during a run.

    Only needed to switch a vendor's profiler: each run carries its level in `RunContext`.
    """
    raise NotImplementedError


@hookspec
def epkit_log(level: int) -> None:
    """The level of the provider's logger changed. May come from any thread, also during a run.

    `level` is one of `logging`'s. Pass it on to the vendor's library.
    """
    raise NotImplementedError


# The remaining hooks are for providers with options, devices, state or a slow compiler.


@hookspec
def epkit_describe() -> Description:
    """State the API version, the options and the traits. Called once, and must be cheap."""
    raise NotImplementedError


@hookspec
def epkit_traits(options: Any, device: Device) -> Mapping[str, Any] | None:
    """Give the traits that depend on the session's options or device, as `{"static_shapes": True}`.

    They replace those of the `Description`. `listed` cannot be among them.
    """
    raise NotImplementedError


@hookspec
def epkit_devices(options: Any) -> Sequence[Device] | Unavailable:
    """List the devices that work now, the preferred one first, or say why there is none.

    Core takes the first real device, or the first emulated one if the user passed
    `{"emulate": True}`. Asking must be cheap and leave the process safe to fork. Without this hook
    the provider has one real device, the host.
    """
    raise NotImplementedError


@hookspec
def epkit_open(options: Any, device: Device, settings: Settings) -> object:
    """Create the provider's state for one session.

    If the state has a `close()` method, core calls it after closing the session's executables.
    If it has `trim()`, core calls that, from any thread, when the user wants idle memory back.
    Raise `DeviceError` if the device cannot be opened after all.

    After a `DeviceRestarted` it is called again for each session, and the executables are loaded
    or compiled anew. The old ones, and the old state, are closed once this call has succeeded and
    their runs have ended. So other sessions may not have closed theirs yet.
    """
    raise NotImplementedError


@hookspec
def epkit_memory(options: Any, device: Device, state: Any) -> DeviceMemory | None:
    """Give the session's access to device memory. Without it, all tensors are host arrays."""
    raise NotImplementedError


@hookspec
def epkit_infer(node: Node, state: Any) -> Sequence[ValueType | None] | None:
    """Give the output types of an operator that onnx does not define, or `None` to pass."""
    raise NotImplementedError


@hookspec
def epkit_decompose(node: Node, options: Any, device: Device) -> Graph | None:
    """Give simpler nodes that compute the same as one that was refused, or `None` to pass.

    The graph reads the node's own inputs, and has an output for each that the node writes. Its
    names start with the node's, and its values need no types. It is offered to this provider
    alone, like a function's body, and replaces the node only if all of it is taken. Its refused
    nodes are decomposed in turn. The toolkit's `decompose` is such a function.
    """
    raise NotImplementedError


@hookspec
def epkit_veto(
    partition: Partition, options: Any, device: Device, settings: Settings, state: Any
) -> str | None:
    """Give a reason to leave a whole partition to the next providers, or `None` to keep it.

    This is for what single nodes do not show, such as too little work to pay for the copies. It
    is asked once the partition is formed and before anything is compiled.
    """
    raise NotImplementedError


@hookspec
def epkit_substitutes(wanted: Sequence[str]) -> Iterable[str]:
    """Give the long names of the providers that this one can serve through another runtime.

    It is asked only of a provider in the entry-point group `epkit.substitutes`, which keeps it
    off the default list: when a listed provider cannot be used, and for
    `get_available_providers()`. `wanted` has the short names of those that cannot, in case it pays
    to look further for them.

    Core then lists this provider in their place. Its option `provider` has their long names in the
    user's order, joined by `+`, and each of their options comes as `LongName.option`.
    """
    raise NotImplementedError


@hookspec
def epkit_load(
    data: memoryview, options: Any, device: Device, settings: Settings, state: Any
) -> Executable:
    """Restore an executable from the bytes that its `serialize()` gave.

    `data` is read-only, aligned to 64 bytes and may be kept. Raise `CompileError` if the bytes are
    stale, and core compiles from the source again.

    The bytes come back only for the same partition, options, `Device.identity` and version of the
    provider. `settings.threads`, `settings.keep_memory` and the run-time options may differ from
    those of the compile.
    """
    raise NotImplementedError
