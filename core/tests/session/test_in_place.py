"""Outputs that are written into bound buffers, and state that is updated in place."""

import numpy as np
import pytest

import epkit
from core.tests.support import Accelerator, Host, floats, model
from epkit import OrtValue, sdk

STEP = model("""g (float[N] state, float[N] x) => (float[N] next, float[N] y) {
    next = Add(state, x)
    y = Neg(next)
}""")
FILL = model("""g (float[N] state, float[N] x) => (float[N] next, float[N] y) {
    next = Max(state, x)
    y = Neg(next)
}""")


class Writing:
    """Writes every output into its buffer, and that of Add or Max over the first operand."""

    def __init__(self, ops=None, **traits):
        super().__init__(ops, **traits)
        self.kernels["Max"] = np.maximum
        self.ops |= {"Max"} if ops is None else set()
        self.written = []
        self.after_run = lambda: None

    @sdk.hookimpl
    def epkit_compile(self, partition):
        def run(inputs, context):
            outputs = self.compute(partition, inputs)
            for position, buffer in context.output_buffers.items():
                if outputs[position].shape == buffer.shape:
                    self.write(outputs[position], buffer)
                    outputs[position] = buffer
                    in_place = any(buffer is each for each in inputs)
                    self.written.append(partition.outputs[position].name + "!" * in_place)
            self.after_run()
            return outputs

        nodes = dict(enumerate(map(partition.producer, partition.outputs)))
        run.direct_outputs = list(nodes)
        run.in_place_outputs = {
            position: partition.inputs.index(node.inputs[0])
            for position, node in nodes.items()
            if node.op in ("Add", "Max") and node.inputs[0] in partition.inputs
        }
        run.append_only_outputs = [at for at in run.in_place_outputs if nodes[at].op == "Max"]
        return run


class WritingHost(Writing, Host):
    device = "cpu"

    def write(self, source, buffer):
        buffer[...] = source


class WritingAccelerator(Writing, Accelerator):
    device = "chip"

    def write(self, source, buffer):
        buffer.data = source.data


@pytest.fixture(params=["host", "device", "static shapes"])
def chip(register, request):
    if request.param == "host":
        return register("chip", WritingHost())
    return register("chip", WritingAccelerator(static_shapes=request.param == "static shapes"))


def value(chip, *numbers):
    return OrtValue.ortvalue_from_numpy(floats(*numbers), chip.device)


def run(session, inputs, outputs):
    binding = session.io_binding()
    for name, each in inputs.items():
        binding.bind_ortvalue_input(name, each)
    for name, each in outputs.items():
        binding.bind_output(name) if each is None else binding.bind_ortvalue_output(name, each)
    session.run_with_iobinding(binding)
    return [each.numpy().tolist() for each in binding.get_outputs()]


def fail(error=epkit.DeviceError):
    def raise_error(*_):
        raise error("the injected fault")

    return raise_error


def test_shared_state_is_updated_in_place_and_other_outputs_are_written_directly(chip):
    session = epkit.InferenceSession(STEP, providers=["chip"], strict=True)
    state, x, y = value(chip, 0, 10), value(chip, 1, 2), value(chip, 0, 0)
    for _ in range(3):
        results = run(session, {"state": state, "x": x}, {"y": y, "next": state})
    assert results == [[-3, -16], [3, 16]]
    assert (state.numpy().tolist(), x.numpy().tolist()) == ([3, 16], [1, 2])
    assert chip.written == ["next!", "y"] * 3


def test_feeds_stay_unchanged_unless_they_are_bound_as_outputs(chip):
    session = epkit.InferenceSession(STEP, providers=["chip"])
    state = value(chip, 5)
    assert run(session, {"state": state, "x": value(chip, 1)}, {"next": None}) == [[6]]
    assert session.run(["next"], {"state": state, "x": [1]})[0].tolist() == [6]
    assert (state.numpy().tolist(), chip.written) == ([5], [])


def test_memory_that_is_bound_twice_by_address_counts_as_shared(chip):
    session = epkit.InferenceSession(STEP, providers=["chip"])
    state, binding = value(chip, 5, 6), session.io_binding()
    where = (chip.device, 0, np.float32, [2], state.data_ptr())
    binding.bind_input("state", *where)
    binding.bind_output("next", *where)
    binding.bind_cpu_input("x", floats(1, 1))
    session.run_with_iobinding(binding)
    assert (state.numpy().tolist(), chip.written) == ([6, 7], ["next!"])


def test_an_output_that_cannot_go_over_its_feed_is_copied_there_afterwards(chip):
    session = epkit.InferenceSession(STEP, providers=["chip"])
    state, x = value(chip, 5), value(chip, 1)
    assert run(session, {"state": state, "x": x}, {"next": x, "y": state}) == [[6], [-6]]
    assert run(session, {"state": x, "x": x}, {"next": x}) == [[12]]
    assert chip.written == []


def test_buffers_that_overlap_are_filled_after_the_run(register):
    chip = register("chip", WritingHost())
    session = epkit.InferenceSession(STEP, providers=["chip"])
    memory = floats(1, 2, 3, 4, 5, 6)
    first, second, third = (OrtValue.ortvalue_from_numpy(memory[i : i + 2]) for i in (0, 1, 4))
    assert run(session, {"state": first, "x": third}, {"next": second}) == [[6, 8]]
    run(session, {"state": third, "x": third}, {"next": first, "y": second})
    assert (memory.tolist(), chip.written) == ([10, -10, -12, 4, 5, 6], [])


def test_state_is_not_overwritten_while_a_later_partition_needs_it(register):
    chip = register("chip", WritingHost(["Add"]))
    graph = model("""g (float[N] state, float[N] x) => (float[N] next, float[N] y) {
        next = Add(state, x)
        y = Sub(next, state)
    }""")
    session = epkit.InferenceSession(graph, providers=["chip", "reference"])
    state = value(chip, 5)
    assert run(session, {"state": state, "x": value(chip, 2)}, {"next": state, "y": None}) == [
        [7],
        [2],
    ]
    assert chip.written == []


def test_an_executable_that_declares_nothing_is_given_no_buffer(register):
    class Plain(Host):
        @sdk.hookimpl
        def epkit_compile(self, partition):
            return lambda inputs, context: (
                [] if context.output_buffers else self.compute(partition, inputs)
            )

    register("chip", Plain())
    session = epkit.InferenceSession(STEP, providers=["chip"])
    state, y = OrtValue.ortvalue_from_numpy(floats(5)), OrtValue.ortvalue_from_numpy(floats(0))
    assert run(session, {"state": state, "x": y}, {"next": state, "y": y}) == [[5], [-5]]


def test_a_buffer_of_the_wrong_shape_is_an_error(chip):
    session = epkit.InferenceSession(STEP, providers=["chip"])
    with pytest.raises(
        epkit.InvalidInput, match=r"output 'y': expected .* \[2\], and got .* \[1\]"
    ):
        run(session, {"state": value(chip, 5), "x": value(chip, 1)}, {"y": value(chip, 0, 0)})


def test_a_run_on_an_append_only_cache_is_redone_after_a_failure(chip):
    session = epkit.InferenceSession(FILL, providers=["chip", "reference"])
    state, chip.after_run = value(chip, 1, 0), fail()
    with pytest.warns(epkit.FallbackWarning, match="device failure"):
        results = run(session, {"state": state, "x": value(chip, 0, 2)}, {"next": state, "y": None})
    assert (results, chip.written) == ([[1, 2], [-1, -2]], ["next!"])
    assert session.last_run.providers == ("reference",)


def test_a_run_on_other_state_is_not_redone_but_the_next_one_fails_over(chip):
    session = epkit.InferenceSession(STEP, providers=["chip", "reference"])
    state, chip.after_run = value(chip, 5), fail()
    arguments = session, {"state": state, "x": value(chip, 1)}, {"next": state}
    with (
        pytest.warns(epkit.FallbackWarning),
        pytest.raises(epkit.DeviceError, match=r"injected fault; .*'state' in place.* undefined"),
    ):
        run(*arguments)
    state.update_inplace(floats(5))
    assert run(*arguments) == [[6]]
    assert session.last_run.providers == ("reference",)


def test_a_cache_that_cannot_be_read_any_more_is_undefined(register):
    chip = register("chip", WritingAccelerator())
    session = epkit.InferenceSession(FILL, providers=["chip", "reference"])
    state = value(chip, 1)
    chip.after_run = chip.before_download = fail()
    with pytest.warns(epkit.FallbackWarning), pytest.raises(epkit.DeviceError, match="undefined"):
        run(session, {"state": state, "x": value(chip, 2)}, {"next": state})


def test_a_cache_that_an_earlier_partition_reads_does_not_count_as_append_only(register):
    chip = register("chip", WritingHost(["Max"]))
    graph = model("""g (float[N] state, float[N] x) => (float[N] next) {
        update = Add(state, x)
        next = Max(state, update)
    }""")
    session = epkit.InferenceSession(graph, providers=["chip", "reference"])
    state, chip.after_run = value(chip, 5), fail()
    with pytest.warns(epkit.FallbackWarning), pytest.raises(epkit.DeviceError, match="undefined"):
        run(session, {"state": state, "x": value(chip, 1)}, {"next": state})


@pytest.mark.parametrize(("graph", "is_undefined"), [(STEP, True), (FILL, False)])
def test_a_run_that_stops_says_whether_the_state_is_still_good(chip, graph, is_undefined):
    session = epkit.InferenceSession(graph, providers=["chip"])
    state, chip.after_run = value(chip, 5), fail(epkit.Cancelled)
    with pytest.raises(epkit.Cancelled) as caught:
        run(session, {"state": state, "x": value(chip, 1)}, {"next": state})
    assert ("undefined" in str(caught.value)) == is_undefined


@pytest.mark.parametrize(
    ("member", "declared"),
    [("direct_outputs", [2]), ("in_place_outputs", {0: 2}), ("append_only_outputs", [0])],
)
def test_a_declaration_out_of_range_is_the_providers_bug(register, member, declared):
    class Careless(Host):
        @sdk.hookimpl
        def epkit_compile(self, partition):
            executable = super().epkit_compile(partition)
            setattr(executable, member, declared)
            return executable

    register("chip", Careless())
    with pytest.raises(epkit.ProviderError, match=member):
        epkit.InferenceSession(STEP, providers=["chip"])
