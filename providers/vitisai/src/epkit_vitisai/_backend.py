"""What the provider does for a session on one of its devices."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from epkit.sdk import Claim, CompileError, Device, Graph, Node, Partition, Refusal
from epkit_vitisai import _native
from epkit_vitisai._board import check_board_runs, choose_target, detected_target
from epkit_vitisai._capability import find_claims
from epkit_vitisai._compiled import Compiled
from epkit_vitisai._compiler import read_precompiled, run_compiler, write_compiler_inputs
from epkit_vitisai._executable import CacheableExecutable, DpuExecutable
from epkit_vitisai._export import Export, export
from epkit_vitisai._fusion import fuse
from epkit_vitisai._isolation import ChildFailed, in_child
from epkit_vitisai._messages import forward_messages, logger
from epkit_vitisai._options import Options
from epkit_vitisai._xmodel import write_graph, write_subgraphs

HARDWARE_RUNNER = "libvart-dpu-runner.so"
EMULATED_RUNNER = str(Path(_native.__file__).with_name("libepkit-dpu-emulator.so"))


class Backend:
    def __init__(self, options: Options, device: Device) -> None:
        self._options = options
        self._device = device
        self._target = choose_target(options.target)
        self._library: str | None = None
        if device.emulated:
            self._library = EMULATED_RUNNER
        elif device.present:
            check_board_runs(self._target)
            self._library = HARDWARE_RUNNER
        if options.export_dir or not device.emulated:
            self._warn_of_assumed_target()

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

    def _warn_of_assumed_target(self) -> None:
        """Machine code for the wrong DPU shows only on the board, if at all."""
        if self._options.target is None and detected_target() is None:
            logger.warning(
                "no DPU reports a fingerprint here, so %s (%#x) is assumed. Set the option "
                "`target` to the board's, which `xdputil query` prints, or which the arch.json "
                "of its design holds.",
                self._target.name,
                self._target.fingerprint,
            )
