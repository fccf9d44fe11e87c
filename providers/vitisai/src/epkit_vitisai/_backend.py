"""The provider's devices, and what it does for a session on one of them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

from epkit.sdk import Claim, CompileError, Device, DeviceError, Graph, Node, Partition, Refusal
from epkit_vitisai import _native
from epkit_vitisai._capability import find_claims
from epkit_vitisai._compiled import Compiled
from epkit_vitisai._compiler import read_precompiled, run_compiler, write_compiler_inputs
from epkit_vitisai._executable import CacheableExecutable, DpuExecutable
from epkit_vitisai._export import Export, export
from epkit_vitisai._fusion import fuse
from epkit_vitisai._isolation import ChildFailed, in_child
from epkit_vitisai._messages import forward_messages, logger
from epkit_vitisai._options import Options
from epkit_vitisai._targets import find_target
from epkit_vitisai._xmodel import write_graph, write_subgraphs

HARDWARE_RUNNER = "libvart-dpu-runner.so"
EMULATED_RUNNER = str(Path(_native.__file__).with_name("libepkit-dpu-emulator.so"))


@functools.cache
def _installed_fingerprints() -> tuple[int, ...]:
    try:
        return tuple(dict.fromkeys(in_child("devices")))
    except ChildFailed as error:
        logger.debug("VART finds no DPU: %s", error)
        return ()


def list_devices(options: Options) -> list[Device]:
    target = find_target(options.target)
    identity = hex(target.fingerprint)
    installed = _installed_fingerprints()
    other = installed and target.fingerprint not in installed
    name = f"DPU {installed[0]:#x}" if other else target.name
    return [
        Device(name, identity=identity, kind="npu", present=bool(installed)),
        Device(
            f"{target.name} emulator", identity=f"emulated {identity}", kind="npu", emulated=True
        ),
    ]


class Backend:
    def __init__(self, options: Options, device: Device) -> None:
        self._options = options
        self._device = device
        self._target = find_target(options.target)
        self._library: str | None = None
        if device.emulated:
            self._library = EMULATED_RUNNER
        elif device.present:
            self._check_fingerprint()
            self._library = HARDWARE_RUNNER

    def capability(self, graph: Graph, nodes: Sequence[Node]) -> Iterable[Claim | Refusal]:
        return find_claims(graph, nodes, self._target)

    def compile(self, partition: Partition) -> DpuExecutable:
        options, graph = self._options, export(partition)
        try:
            xmodel = self._obtain(graph)
        finally:
            forward_messages()
        compiled = Compiled(xmodel, graph.inputs, graph.outputs)
        return self._open(compiled, foreign=bool(options.xmodel) or not self._device.emulated)

    def load(self, data: memoryview) -> DpuExecutable:
        return self._open(Compiled.unpack(data), foreign=True)

    def _obtain(self, graph: Export) -> bytes:
        options, target = self._options, self._target
        if options.export_dir:
            exported = write_graph(graph.name, graph.ops)
            write_compiler_inputs(Path(options.export_dir), graph.name, exported, target)
        if options.xmodel:
            return read_precompiled(Path(options.xmodel), graph.name)
        if self._device.emulated:
            return write_subgraphs(graph.name, fuse(graph.ops, target))
        return run_compiler(
            options.compiler, graph.name, write_graph(graph.name, graph.ops), target
        )

    def _open(self, compiled: Compiled, *, foreign: bool) -> DpuExecutable:
        if foreign:
            try:
                in_child(
                    "rehearse", self._target.fingerprint, self._library or "", data=compiled.xmodel
                )
            except ChildFailed as error:
                raise CompileError(f"the xmodel cannot be used: {error}") from error
        # A cache entry would hide a change to the user's files, and skip the export.
        uses_files = self._options.export_dir or (self._options.xmodel and self._device.present)
        try:
            return (DpuExecutable if uses_files else CacheableExecutable)(compiled, self._library)
        finally:
            forward_messages()

    def _check_fingerprint(self) -> None:
        """VART may give a runner any core, and aborts if that core has a different fingerprint."""
        installed = _installed_fingerprints()
        if installed != (self._target.fingerprint,):
            found = " and ".join(map(hex, installed))
            raise DeviceError(
                f"the DPU's fingerprint is {found}, but that of the target {self._target.name} is "
                f"{self._target.fingerprint:#x}; give the DPU's as the option `target`"
            )
