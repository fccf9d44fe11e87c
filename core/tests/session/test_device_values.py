"""OrtValue, IOBinding and DLPack."""

import numpy as np
import pytest

import epkit
from core.tests.support import Accelerator, Host, floats, model
from epkit import OrtValue

STEP = model("""g (float[N] state, float[N] x) => (float[N] next, float[N] y) {
    next = Add(state, x)
    y = Neg(next)
}""")


@pytest.fixture(params=[True, False], ids=["static", "dynamic"])
def npu(register, request):
    return register("npu", Accelerator(static_shapes=request.param))


@pytest.fixture
def session(npu):
    return epkit.InferenceSession(STEP, providers=["npu"], strict=True)


def copies(provider):
    return provider.counts["upload"], provider.counts["download"]


def test_state_stays_on_the_device_across_runs(session, npu):
    state, x = floats(0, 10), OrtValue.ortvalue_from_numpy(floats(1, 2), "npu")
    for _ in range(5):
        (state,) = session.run_with_ort_values(["next"], {"state": state, "x": x})
    assert copies(npu) == (2, 0)
    assert (state.device_name(), state.shape(), state.data_type()) == ("npu", [2], "tensor(float)")
    assert (state.element_type(), state.tensor_size_in_bytes()) == (1, 8)
    assert np.asarray(state).tolist() == [5, 20]


def test_a_device_value_keeps_its_provider_open_and_passes_between_sessions(session, npu, register):
    (value,) = session.run_with_ort_values(["y"], {"state": [1], "x": [2]})
    session.close()
    assert "close state" not in npu.log

    with epkit.InferenceSession(STEP, providers=["npu"]) as same_device:
        npu.log.clear()
        assert same_device.run(["next"], {"state": value, "x": value})[0].tolist() == [-6]
    assert npu.log[0] == "synchronize"
    assert copies(npu) == (0, 1)

    register("other", Accelerator())
    for providers in (["other"], ["cpu"]):
        elsewhere = epkit.InferenceSession(STEP, providers=providers)
        assert elsewhere.run(["next"], {"state": value, "x": [1]})[0].tolist() == [-2]
    del value
    assert npu.log[-1] == "close state"
    assert not npu.tensors


def test_device_feeds_are_checked_like_any_other(session):
    for wrong in (np.ones(1), np.ones((1, 1), np.float32)):
        with pytest.raises(epkit.InvalidInput, match="input 'x': expected"):
            session.run(None, {"state": [1], "x": OrtValue.ortvalue_from_numpy(wrong, "npu")})


def test_a_result_that_is_a_feed_is_a_tensor_of_its_own(session):
    x = OrtValue.ortvalue_from_numpy(floats(1), "npu")
    (echo,) = session.run_with_ort_values(["x"], {"state": [1], "x": x})
    x.update_inplace([2])
    assert (echo.device_name(), echo.numpy().tolist(), x.numpy().tolist()) == ("npu", [1], [2])


def test_an_executable_may_keep_some_values_on_the_host(register):
    class Mixed(Accelerator):
        @epkit.sdk.hookimpl
        def epkit_compile(self, partition):
            def run(inputs, context):
                total = inputs[0].read(self) + inputs[1]
                return [total, -total]

            run.host_inputs, run.host_outputs = [1], [0, 1]
            return run

    mixed = register("mixed", Mixed(static_shapes=False))
    session = epkit.InferenceSession(STEP, providers=["mixed"])
    assert session.run(["y"], {"state": [1], "x": [2]})[0].tolist() == [-3]
    assert copies(mixed) == (1, 0)
    assert session.placement.copies == (epkit.Copy("state", "host", "mixed"),)


class Foreign:
    """Another library's tensor, which speaks DLPack and nothing else."""

    def __init__(self, value):
        self.__dlpack__, self.__dlpack_device__ = value.__dlpack__, value.__dlpack_device__


def test_dlpack_in_and_out_on_a_device(session, npu, register):
    foreign = Foreign(OrtValue.ortvalue_from_numpy(floats(4), "npu"))
    feeds = {"state": foreign, "x": OrtValue.from_dlpack(foreign)}
    (result,) = session.run_with_ort_values(["next"], feeds)
    assert copies(npu) == (1, 0)
    assert result.__dlpack__().read(npu).tolist() == [8]
    assert npu.log[-1] == "synchronize"

    register("host", Host())
    with pytest.raises(epkit.InvalidInput, match="on a device that no provider here uses"):
        epkit.InferenceSession(STEP, providers=["host"]).run(None, feeds)


def test_host_values_share_memory():
    array = floats(1, 2)
    value = OrtValue.ortvalue_from_numpy(array)
    value.update_inplace(floats(3, 4))
    assert array.tolist() == [3, 4]
    assert np.shares_memory(np.from_dlpack(value), array)
    assert OrtValue.from_dlpack(Foreign(array)).data_ptr() == value.data_ptr() == array.ctypes.data
    assert (value.device_name(), value.is_tensor(), value.has_value()) == ("cpu", True, True)


def test_only_the_user_waits_for_the_whole_device(session, npu, monkeypatch):
    state, binding = OrtValue.ortvalue_from_numpy(floats(0, 10), "npu"), session.io_binding()
    binding.bind_ortvalue_input("state", state)
    binding.bind_cpu_input("x", floats(1, 2))
    binding.bind_ortvalue_output("next", state)
    npu.log.clear()
    binding.synchronize_inputs()
    assert npu.log == ["synchronize"]  # All that a provider of version 1 can do.

    waits = []
    monkeypatch.setattr(epkit.sdk.DeviceMemory, "synchronize_device", lambda _: waits.append(1))
    session.run_with_iobinding(binding)
    assert not waits
    binding.synchronize_inputs()
    binding.synchronize_outputs()
    assert len(waits) == 2


def test_binding_to_devices_values_and_addresses(session, npu):
    state = OrtValue.ortvalue_from_numpy(floats(0, 10), "npu")
    x, y = floats(1, 2), floats(0, 0)
    binding = session.io_binding()
    binding.bind_input("state", "npu", 0, np.float32, [2], state.data_ptr())
    binding.bind_input("x", "cpu", 0, 1, [2], x.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, [2], y.ctypes.data)
    binding.bind_ortvalue_output("next", state)
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert (y.tolist(), state.numpy().tolist()) == ([-3, -16], [3, 16])
    assert binding.get_outputs()[1] is state

    binding.clear_binding_outputs()
    binding.bind_cpu_input("x", floats(1, 1))
    binding.bind_output("next", "npu")
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert [each.device_name() for each in binding.get_outputs()] == ["npu", "cpu"]
    assert [each.tolist() for each in binding.copy_outputs_to_cpu()] == [[4, 17], [-4, -17]]


def test_an_output_computed_on_the_host_is_moved_to_where_it_is_bound(npu):
    session = epkit.InferenceSession(STEP, providers=["cpu"])
    binding = session.io_binding()
    binding.bind_cpu_input("state", floats(1))
    binding.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(floats(2)))
    binding.bind_output("y", "npu")
    session.run_with_iobinding(binding)
    (y,) = binding.get_outputs()
    assert (y.device_name(), y.numpy().tolist()) == ("npu", [-3])


def test_bad_bindings_are_clear_errors(session):
    binding = session.io_binding()
    with pytest.raises(epkit.InvalidInput, match="output bound"):
        session.run_with_iobinding(binding)
    with pytest.raises(epkit.InvalidInput, match="no outputs yet"):
        binding.get_outputs()
    with pytest.raises(epkit.InvalidInput, match="not an address"):
        binding.bind_input("x", "cpu", 0, np.float32, [1], 0)
    with pytest.raises(epkit.InvalidInput, match="negative"):
        OrtValue.ortvalue_from_shape_and_type([-1], np.float32)
    with pytest.raises(epkit.InvalidOption, match="not installed"):
        binding.bind_output("y", "DmlExecutionProvider")

    binding.bind_cpu_input("state", [1])
    binding.bind_cpu_input("x", [1])
    binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_shape_and_type([2], np.float32, "npu"))
    with pytest.raises(epkit.InvalidInput, match=r"output 'y': expected float of shape \[2\]"):
        session.run_with_iobinding(binding)
