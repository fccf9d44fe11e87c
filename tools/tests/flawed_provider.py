"""A provider of Relu and Add that is right, but for the one flaw that its option names."""

import ctypes
import itertools
import os
import pickle
import threading
import time
from dataclasses import dataclass

import numpy as np

from epkit import sdk

KERNELS = {"Relu": lambda x: np.maximum(x, 0), "Add": np.add}
current_flaw = ""
questions = itertools.count()


@dataclass
class Options:
    flaw: str = ""


@sdk.hookimpl
def epkit_describe():
    return sdk.Description(api_version=1, options=Options, concurrent=True)


@sdk.hookimpl
def epkit_devices(options):
    global current_flaw
    current_flaw = options.flaw
    if options.flaw == "no_device":
        return sdk.Unavailable("no card is plugged in", "plug one in")
    if options.flaw == "probe_aborts":
        os.abort()
    return [sdk.Device("test card", precision="float16" if "admits" in options.flaw else None)]


@sdk.hookimpl
def epkit_capability(nodes, options):
    if options.flaw == "capability_raises":
        raise KeyError("oops")
    for node in nodes:
        op = node.op_type if options.flaw == "ignores_domain" else node.op
        if options.flaw == "fickle" and next(questions) % 2:
            continue
        if op in KERNELS and all(value.dtype == sdk.DataType.FLOAT for value in node.reads()):
            yield sdk.Claim(node)
        else:
            yield sdk.Refusal(node, "only float Relu and Add")


@sdk.hookimpl
def epkit_compile(partition, options):
    if options.flaw == "cannot_compile":
        raise sdk.CompileError("out of registers")
    if options.flaw == "leaks_threads":
        threading.Thread(target=time.sleep, args=(2,), daemon=True).start()
    return (WritingProgram if "buffer" in options.flaw else Program)(
        options.flaw,
        [value.name for value in partition.inputs],
        [value.name for value in partition.outputs],
        [
            (n.name, n.op_type, [v.name for v in n.reads()], n.output().name)
            for n in partition.nodes
        ],
        {v.name: v.constant for node in partition.nodes for v in node.reads() if v.is_constant},
    )


@sdk.hookimpl
def epkit_load(data):
    program = pickle.loads(data)
    if program.flaw == "loads_wrongly":
        program.flaw = "off_by_one"
    return program


@sdk.hookimpl
def epkit_log(level):
    if current_flaw == "log_raises" and level == 10:
        raise ValueError("no such level")


@dataclass
class Program:
    flaw: str
    inputs: list
    outputs: list
    steps: list
    constants: dict
    kept: object = None

    def __call__(self, inputs, context):
        values = self.constants | dict(zip(self.inputs, inputs, strict=True))
        for name, op, reads, writes in self.steps:
            start = time.time_ns() if self.flaw == "wall_clock" else time.perf_counter_ns()
            self.misbehave(op, inputs)
            values[writes] = np.asarray(KERNELS[op](*(values[read] for read in reads)))
            context.record(sdk.Span(op, start, 1, ["ghost" if self.flaw == "ghost_node" else name]))
        return [self.spoil(values[name], inputs[0]) for name in self.outputs]

    def misbehave(self, op, inputs):
        match self.flaw, op:
            case "segfaults", "Relu":
                bytes(ctypes.c_char.from_address(8))
            case "hangs", "Relu":
                time.sleep(600)
            case "loses_device", "Relu":
                raise sdk.DeviceLost("it fell off the bus")
            case "chatty", _:
                os.write(1, b'{"outcome": "passed"}\n')
            case "trips_on_empty", _:
                inputs[0].max()

    def spoil(self, output, first_input):
        match self.flaw:
            case "off_by_one":
                return output + 1
            case "fuses_wrongly" if len(self.outputs) < len(self.steps):
                return output * 2
            case "wrong_type":
                return output.astype(np.float64)
            case "rounds" | "rounds_and_admits":
                return output * np.float32(1.002)
            case "changes_input":
                ctypes.memset(first_input.ctypes.data, 0, first_input.nbytes)
            case "returns_input":
                return first_input
            case "reuses_output":
                self.kept = output if self.kept is None else self.kept
                self.kept[...] = output
                return self.kept
            case "shares_scratch":
                self.kept = output
                time.sleep(0.001)
                return self.kept.copy()
            case "frees_on_close":
                self.kept = output
        return output

    def serialize(self):
        return pickle.dumps(self)

    def close(self):
        if self.flaw == "close_raises":
            raise OSError("busy")
        if self.flaw == "frees_on_close":
            self.kept.fill(-1)


class WritingProgram(Program):
    """Writes its first output into a buffer, which may be its first input."""

    direct_outputs = (0,)

    @property
    def in_place_outputs(self):
        return {0: 0}

    @property
    def append_only_outputs(self):
        return (0,) if self.flaw == "buffer_is_not_append_only" else ()

    def __call__(self, inputs, context):
        buffer = context.output_buffers.get(0)
        is_input = buffer is inputs[0]
        if self.flaw == "buffer_is_cleared_early" and is_input:
            buffer.fill(0)
        outputs = super().__call__(inputs, context)
        if buffer is None or self.flaw == "buffer_is_ignored":
            return outputs
        if self.flaw == "buffer_is_taken_for_zeros" and not is_input:
            outputs[0] += buffer
        buffer[...] = outputs[0]
        return [buffer, *outputs[1:]]
