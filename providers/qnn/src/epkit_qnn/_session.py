"""The provider's state for one session."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from epkit.sdk import CompileError, DeviceError, InvalidOption, Settings
from epkit_qnn import _native
from epkit_qnn._backend import Backend, qnn_call
from epkit_qnn._encoding import Encoder, Role, encode_tensor
from epkit_qnn._interface import Interface, Port
from epkit_qnn._options import Options
from epkit_qnn._program import Operation, Tensor

_PROFILE_LEVELS = {"off": 0, "basic": 1, "detailed": 2}
# For each performance mode: the voltage corner, the microseconds that waking up may take, and
# whether the NPU may scale its clocks.
_VOTES = {
    "burst": (0xA0, 40, False),
    "sustained_high_performance": (0x80, 100, False),
    "high_performance": (0x80, 100, False),
    "balanced": (0x70, 1000, True),
    "low_balanced": (0x60, 1000, True),
    "high_power_saver": (0x50, 1000, True),
    "power_saver": (0x40, 1000, True),
    "low_power_saver": (0x30, 1000, True),
    "extreme_power_saver": (0x20, 1000, True),
}


class Session:
    def __init__(self, backend: Backend, options: Options, settings: Settings) -> None:
        self.backend = backend
        self.fuse = settings.optimize
        self.profile_level = _PROFILE_LEVELS[options.profiling_level]
        self._options = options
        self._vote: _native.PowerVote | None = None
        tuned = options.optimization_level or options.vtcm_mb or options.performance_mode in _VOTES
        if not backend.is_htp and (tuned or options.soc):
            raise InvalidOption("QNN's CPU backend has none of the options that tune HTP")
        if options.performance_mode in _VOTES:
            with qnn_call(DeviceError):
                self._vote = backend.native.vote(*_VOTES[options.performance_mode])

    def compile(
        self,
        encoder: Encoder,
        steps: Mapping[str, Operation],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> _native.Graph:
        with qnn_call(CompileError):
            return self.backend.native.compile(
                [encoder.operation(operation, name) for name, operation in steps.items()],
                [encoder.tensor(tensor) for tensor in inputs],
                [encoder.tensor(tensor) for tensor in outputs],
                self._options.optimization_level,
                self._options.vtcm_mb,
            )

    def restore(self, binary: memoryview, interface: Interface) -> _native.Graph:
        inputs = [_encode_port(port, Role.INPUT) for port in interface.inputs]
        outputs = [_encode_port(port, Role.OUTPUT) for port in interface.outputs]
        with qnn_call(CompileError):
            return self.backend.native.restore(binary, inputs, outputs)

    def close(self) -> None:
        self._vote = None


def _encode_port(port: Port, role: Role) -> _native.Tensor:
    tensor = Tensor(port.shape, np.dtype(port.dtype), port.quantization)
    return encode_tensor(tensor, port.name, role, port.id)
