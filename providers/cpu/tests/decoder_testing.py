"""Running a node of a decoder with its state in place."""

import contextlib
from unittest import mock

import numpy as np
import onnx
from cpu_testing import assert_same, cpu_session, node_model, run_cpu

import epkit
from epkit_cpu._executable import CpuExecutable


def int32(*values):
    return np.array(values, np.int32)


def microsoft_model(op_type, *inputs, **options):
    """onnxruntime cannot infer the type of a fourth output, which holds scores."""
    model, feeds = node_model(f"com.microsoft.{op_type}", *inputs, **options)
    for output in model.graph.output[3:]:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model, feeds


def run_in_place(model, feeds, states):
    """`states` maps outputs to the inputs that they overwrite. The feeds are left as they are."""
    buffers = {name: feeds[name].copy() for name in states.values()}
    with watching_buffers() as written, cpu_session(model) as session:
        binding = session.io_binding()
        for name, array in (feeds | buffers).items():
            binding.bind_cpu_input(name, array)
        for output in session.get_outputs():
            if output.name in states:
                value = epkit.OrtValue.ortvalue_from_numpy(buffers[states[output.name]])
                binding.bind_ortvalue_output(output.name, value)
            else:
                binding.bind_output(output.name)
        session.run_with_iobinding(binding)
        for buffer in buffers.values():
            assert any(np.shares_memory(buffer, each) for each in written), "core made a copy"
        return binding.copy_outputs_to_cpu()


def run_both_ways(model, feeds, states):
    """For a state that comes out the same whether or not it is updated in place."""
    outputs = run_cpu(model, feeds)
    assert_same(run_in_place(model, feeds, states), outputs, 0)
    return outputs


@contextlib.contextmanager
def watching_buffers():
    """Collects the buffers that core lets the provider write to, in sessions opened within."""
    buffers, call = [], CpuExecutable.__call__

    def watched(self, inputs, context):
        buffers.extend(context.output_buffers.values())
        return call(self, inputs, context)

    with mock.patch.object(CpuExecutable, "__call__", watched):
        yield buffers
