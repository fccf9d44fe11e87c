"""The provider's state for one session."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from epkit.sdk import CompileError, DeviceError, InvalidOption, Settings
from epkit_qnn import _native
from epkit_qnn._backend import Backend
from epkit_qnn._chips import Chip
from epkit_qnn._contexts import Context
from epkit_qnn._encoding import Encoder, Role, encode_tensor
from epkit_qnn._floats import BFLOAT16, FLOAT16
from epkit_qnn._interface import Interface, Port
from epkit_qnn._log import logger
from epkit_qnn._options import Options
from epkit_qnn._power import Vote, votes_of_run
from epkit_qnn._profiling import EventFile
from epkit_qnn._program import Operation, Tensor, Unsupported

_PROFILING = {"off": 0, "basic": 1, "detailed": 2, "optrace": 3}
_PRIORITIES = {"low": 0, "normal": None, "normal_high": 150, "high": 200}
_OLDEST_ARCHITECTURES = {"bfloat16": 81, "extended_udma": 81}


class Session:
    """Compiles and restores graphs with the session's options, and holds its votes.

    Attributes:
        chip: The one that it compiles for: the real one, or else the simulated one.
        floats: `None` on the CPU backend, which has float32.
    """

    def __init__(self, backend: Backend, options: Options, settings: Settings) -> None:
        self.backend = backend
        self.fuse = settings.optimize
        self.profiling = _PROFILING[options.profiling_level]
        self.event_file = EventFile(path) if (path := options.profiling_file_path) else None
        if not backend.is_htp:
            options = Options(max_contexts=options.max_contexts)  # The rest tune HTP.
            self.profiling = min(self.profiling, _PROFILING["detailed"])
        self.floats = (BFLOAT16 if options.bfloat16 else FLOAT16) if backend.is_htp else None
        device_id = options.device_id if backend.drives_npu else 0
        self.chip = _chip_of(backend, device_id, options)
        self._max_contexts = options.max_contexts
        self._settings = _native.GraphSettings(
            options.optimization_level,
            options.vtcm_mb,
            options.extended_udma,
            options.profiling_level == "optrace",
            _PRIORITIES[options.priority],
        )
        self._spill_fill = _SpillFill() if options.share_spill_fill and backend.drives_npu else None
        self._ballot = backend.ballots[device_id]
        with backend.call(DeviceError):
            self._stand_for(Vote(options.performance_mode, options.rpc_control_latency))

    def validate(self, operation: Operation) -> None:
        def refusal(cause: str) -> Unsupported:
            inputs = ", ".join(map(str, operation.inputs))
            return Unsupported(f"{self.backend.name} refuses {operation.type}({inputs}): {cause}")

        encoder = Encoder(self.floats)
        with self.backend.call(refusal):
            self.backend.native.validate(encoder.operation(operation, "op"))

    def compile(
        self,
        encoder: Encoder,
        steps: Mapping[str, Operation],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> Context:
        def make() -> _native.Graph:
            return self.backend.native.compile(
                [encoder.operation(operation, name) for name, operation in steps.items()],
                [encoder.tensor(tensor) for tensor in inputs],
                [encoder.tensor(tensor) for tensor in outputs],
                self._settings,
            )

        return self._admit(Context(self.backend.contexts, self._max_contexts), make)

    def restore(self, binary: memoryview, interface: Interface) -> Context:
        context = Context(self.backend.contexts, self._max_contexts, binary)
        return self._admit(context, lambda: self._restore(binary, interface, 0, None))

    @contextlib.contextmanager
    def running(
        self, context: Context, interface: Interface, config: Mapping[str, str]
    ) -> Iterator[_native.Graph]:
        """The graph, loaded, and with the NPU set as the run's config entries ask."""
        with self.backend.call(DeviceError), contextlib.ExitStack() as held:
            if config and self.backend.is_htp:
                if config.get("qnn.lora_config"):
                    raise InvalidOption(
                        "qnn.lora_config is not supported; feed the adapter's weights"
                    )
                during, after = votes_of_run(config, self._vote)
                held.enter_context(self._ballot.overriding(self, during))
                self._stand_for(after)
            if self._spill_fill is not None:
                held.enter_context(self._spill_fill.lock)
            yield held.enter_context(context.loaded(lambda: self._reload(context, interface)))

    def close(self) -> None:
        if self.backend.restart is None:
            with self.backend.call(DeviceError):
                self._stand_for(Vote())

    def _stand_for(self, vote: Vote) -> None:
        self._vote = vote
        self._ballot.cast(self, vote)

    def _admit(self, context: Context, make: Callable[[], _native.Graph]) -> Context:
        with self.backend.call(CompileError), context.loaded(make) as graph:
            if (shared := self._spill_fill) is not None:
                # A buffer cannot grow. So graphs join one at their first run, when more are known.
                shared.make_room(graph.spill_fill_bytes())
                context.unload_if_idle()
        return context

    def _reload(self, context: Context, interface: Interface) -> _native.Graph:
        if (shared := self._spill_fill) is None:
            return self._restore(context.binary(), interface, 0, None)
        leader = None if shared.leader is None or shared.leader.is_closed else shared.leader
        graph = self._restore(context.binary(), interface, shared.size, leader)
        shared.leader = leader or graph
        return graph

    def _restore(
        self, binary: memoryview, interface: Interface, shared: int, leader: _native.Graph | None
    ) -> _native.Graph:
        inputs = [self._encode(port, Role.INPUT) for port in interface.inputs]
        outputs = [self._encode(port, Role.OUTPUT) for port in interface.outputs]
        return self.backend.native.restore(binary, inputs, outputs, self._settings, shared, leader)

    def _encode(self, port: Port, role: Role) -> _native.Tensor:
        tensor = Tensor(port.shape, np.dtype(port.dtype), port.quantization)
        return encode_tensor(tensor, self.floats, port.name, role, port.id)


class _SpillFill:
    """The buffer that a session's graphs share, for what does not fit in the NPU's own memory.

    Attributes:
        leader: The graph that made it, through which the others join.
        lock: Only one of them may run at a time.
    """

    def __init__(self) -> None:
        self.size = 0
        self.leader: _native.Graph | None = None
        self.lock = threading.Lock()

    def make_room(self, size: int) -> None:
        with self.lock:
            if size > self.size:
                self.size, self.leader = size, None


def _chip_of(backend: Backend, device_id: int, options: Options) -> Chip:
    chip = backend.chips.get(device_id)
    if chip is None:
        raise DeviceError(f"QNN finds no NPU with the id {device_id}, only {list(backend.chips)}")
    if any(options.chip) and not chip.runs_code_of(options.chip):
        logger.warning("the options name %s, but this is %s, which is used", options.chip, chip)
    for name, first in _OLDEST_ARCHITECTURES.items():
        if getattr(options, name) and 0 < chip.architecture < first:
            raise InvalidOption(f"option {name!r} needs Hexagon v{first}, and the chip is {chip}")
    return chip
