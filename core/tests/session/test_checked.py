"""`SessionOptions.check_providers` names each breach of the contract, and accepts all else."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import epkit
from core.tests.session.test_in_place import STEP, WritingAccelerator, WritingHost, run, value
from core.tests.support import Accelerator, Host, floats, model
from epkit import sdk

TWO = model("g (float[N] x) => (float[N] y, float[N] z) { y = Relu(x) z = Abs(x) }")
CHECKED = epkit.SessionOptions(check_providers=True)


class Tensor(sdk.DeviceTensor):
    """Several of these can cover one array, and nothing about them shows it."""

    def __init__(self, array):
        self.array, self.dtype, self.shape = array, sdk.DataType.of(array.dtype), array.shape


class Memory(sdk.DeviceMemory):
    def allocate(self, dtype, shape):
        return Tensor(np.empty(shape, dtype.numpy))

    def upload(self, source, target):
        target.array[...] = source

    def download(self, source, target):
        target[...] = source.array


class Spoiling(Host):
    """`spoil(inputs, outputs, earlier)` gives the outputs. `earlier` are those of its last run."""

    def __init__(self, spoil):
        super().__init__()
        self.spoil, self.earlier = spoil, None

    def compute(self, partition, inputs):
        self.earlier = self.spoil(inputs, super().compute(partition, inputs), self.earlier)
        return self.earlier


class SpoilingOnDevice(Spoiling):
    def compute(self, partition, inputs):
        return list(map(Tensor, super().compute(partition, [each.array for each in inputs])))

    @sdk.hookimpl
    def epkit_memory(self):
        return Memory()


def changes_input(inputs, outputs, earlier):
    inputs[0][-1] += 1
    return outputs


def overwrites_earlier(inputs, outputs, earlier):
    for array in earlier or ():
        array[0] += 1
    return outputs


BREACHES = {
    "changed the input 'x'; inputs must be left unchanged": changes_input,
    "gave the output 'z' memory that it shares with the input 'x'; outputs belong": (
        lambda inputs, outputs, earlier: [outputs[0], inputs[0][:]]
    ),
    "gave the output 'y' memory that it shares with the output 'z'; outputs belong": (
        lambda inputs, outputs, earlier: [outputs[0], outputs[0][:]]
    ),
    "gave the output 'y' memory that it shares with the output 'y' of an earlier run": (
        lambda inputs, outputs, earlier: earlier or outputs
    ),
    "overwrote the output 'y' of an earlier run; outputs belong": overwrites_earlier,
    "gave the output 'y' the shape [2]; for the inputs of this run it must be [3]": (
        lambda inputs, outputs, earlier: [outputs[0][:2], outputs[1]]
    ),
}


def run_twice(session):
    for _ in range(2):
        session.run(None, {"x": floats(1, 2, 3)})


@pytest.mark.parametrize("kind", [Spoiling, SpoilingOnDevice])
@pytest.mark.parametrize("words", BREACHES)
def test_a_breach_names_the_provider_the_partition_the_value_and_the_rule(register, kind, words):
    register("chip", kind(BREACHES[words]))
    with pytest.raises(epkit.ProviderError) as caught:
        run_twice(epkit.InferenceSession(TWO, CHECKED, ["chip"]))
    assert str(caught.value).startswith(f"provider 'chip': the executable of chip#0 {words}")
    run_twice(epkit.InferenceSession(TWO, providers=["chip"]))  # Unchecked, it goes unnoticed.


def test_finding_what_an_output_shares_leaves_the_users_tensor_as_it_was(register):
    register("chip", SpoilingOnDevice(lambda inputs, outputs, earlier: [outputs[0], inputs[0]]))
    session = epkit.InferenceSession(TWO, CHECKED, ["chip"])
    x = epkit.OrtValue.ortvalue_from_numpy(floats(1, 2), "chip")
    with pytest.raises(epkit.ProviderError, match="shares with the input 'x'"):
        session.run(None, {"x": x})
    assert x.numpy().tolist() == [1, 2]


def test_a_constant_must_not_be_given_out(register):
    chip = register("chip", Host(kernels={"Add": lambda x, weights: weights}))
    text = "g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }"
    session = epkit.InferenceSession(model(text), CHECKED, ["chip"])
    with pytest.raises(epkit.ProviderError, match="gave the constant 'w' as the output 'y'"):
        session.run(None, {"x": floats(0, 0)})
    assert chip.counts["run"] == 1


def test_a_shape_that_follows_from_the_contents_of_an_input_is_checked(register):
    register("chip", Host(kernels={"Reshape": lambda x, _: x.reshape(2, 3).copy()}))
    text = "g (float[6] x, int64[2] to) => (float[M, N] y) { y = Reshape(x, to) }"
    session = epkit.InferenceSession(model(text), CHECKED, ["chip"])
    feeds = {"x": floats(*range(6)), "to": np.int64([2, -1])}
    assert session.run(None, feeds)[0].shape == (2, 3)
    with pytest.raises(epkit.ProviderError, match=r"must be \[3, 2\]"):
        session.run(None, feeds | {"to": np.int64([3, -1])})


@pytest.mark.parametrize("chip", [Host(concurrent=True), Accelerator(concurrent=True)])
def test_callers_may_change_their_results_while_other_threads_run(register, chip):
    register("chip", chip)
    with epkit.InferenceSession(TWO, CHECKED, ["chip"]) as session:

        def work(number):
            y, z = session.run(None, {"x": floats(*[-number] * (number % 3))})
            y += z
            return y.tolist()

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, range(60))) == [[n] * (n % 3) for n in range(60)]
    assert chip.counts["close executable"] == len(chip.compiled)


@pytest.mark.parametrize("kind", [WritingHost, WritingAccelerator])
def test_declared_buffers_and_state_in_place_are_no_breach(register, kind):
    chip = register("chip", kind())
    session = epkit.InferenceSession(STEP, CHECKED, ["chip"])
    state, x, y = value(chip, 0, 10), value(chip, 1, 2), value(chip, 0, 0)
    for _ in range(3):
        results = run(session, {"state": state, "x": x}, {"y": y, "next": state})
    assert results == [[-3, -16], [3, 16]]
    assert chip.written == ["next!", "y"] * 3


def test_state_in_place_does_not_excuse_changing_another_input(register):
    chip = register("chip", WritingHost())
    session = epkit.InferenceSession(STEP, CHECKED, ["chip"])
    state, x = value(chip, 0), floats(1)
    chip.after_run = lambda: x.fill(7)
    with pytest.raises(epkit.ProviderError, match="changed the input 'x'"):
        run(session, {"state": state, "x": epkit.OrtValue.ortvalue_from_numpy(x)}, {"next": state})


def test_the_variable_turns_it_on(register, monkeypatch):
    register("chip", Spoiling(changes_input))
    monkeypatch.setenv("EPKIT_CHECK_PROVIDERS", "1")
    with pytest.raises(epkit.ProviderError, match="changed the input"):
        run_twice(epkit.InferenceSession(TWO, providers=["chip"]))


class Saving(Spoiling):
    @sdk.hookimpl
    def epkit_compile(self, partition):
        self.executable = super().epkit_compile(partition)
        self.executable.serialize = lambda: b"program"
        return self.executable

    @sdk.hookimpl
    def epkit_load(self):
        self.log.append("load")
        return copy.copy(self.executable)


def test_what_is_loaded_from_a_compiled_file_is_checked(register, tmp_path):
    chip = register("chip", Saving(changes_input))
    epkit.compile(TWO.SerializeToString(), tmp_path / "two.epkit", providers=["chip"])
    chip.executable.closed = False
    with pytest.raises(epkit.ProviderError, match="changed the input 'x'"):
        run_twice(epkit.InferenceSession(tmp_path / "two.epkit", CHECKED))
    assert (len(chip.compiled), chip.counts["load"]) == (1, 1)


@pytest.mark.parametrize("setting", ["0", "1"])
def test_only_a_checked_session_imports_the_checks(setting):
    program = (
        "import sys, epkit; from core.tests.session.test_checked import TWO, run_twice;"
        "run_twice(epkit.InferenceSession(TWO));"
        "print(int('epkit._runtime.checked' in sys.modules))"
    )
    variables = {
        **os.environ,
        "EPKIT_CHECK_PROVIDERS": setting,
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    done = subprocess.run(
        [sys.executable, "-c", program], env=variables, capture_output=True, text=True
    )
    assert done.stdout.strip() == setting, done.stderr
