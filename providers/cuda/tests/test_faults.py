"""Bad indices, full memory, lost devices and missing drivers."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
from cpu_testing import assert_same, normal, text_model
from cuda_testing import cuda_session

import epkit

NEGATE = "g (float[n] x) => (float[n] y) { y = Neg(x) }"
LAUNCH_OUT_OF_RESOURCES = 701


def session_with_fallback(**options):
    return epkit.InferenceSession(text_model(NEGATE), providers=[("cuda", options), "cpu"])


def served_by(session, size):
    x = normal(size)
    assert_same(session.run(None, {"x": x}), [-x])
    return session.last_run.providers


def in_child(script, environment=None):
    """Losing a device, or finding none, is for the life of a process."""
    prelude = f"""
        import ctypes, os, warnings
        import numpy as np, onnx, epkit
        warnings.simplefilter("always")
        model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 20]> {NEGATE}')
        def report(session):
            (y,) = session.run(None, {{"x": np.ones(2, np.float32)}})
            print(*session.last_run.providers, y.sum(), flush=True)
    """
    command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines(), done.stderr


@pytest.mark.parametrize(
    "node", ["Gather(x, i)", "GatherElements(x, i)", 'ScatterElements<reduction = "add">(x, i, x)']
)
def test_a_bad_index_is_an_error_and_the_device_goes_on(node):
    model = text_model(f"""g (float[3] x, int64[3] i) => (float[3] y) {{
        [indexing] taken = {node}
        y = Softmax(taken)
    }}""")
    with cuda_session(model, pooled=True) as session:
        good = {"x": normal(3), "i": np.array([2, -3, 1])}
        expected = session.run(None, good)
        for index in (3, -4, 2**32, -(2**63)):
            with pytest.raises(
                epkit.InvalidInput, match="out of range for an axis of size 3"
            ) as bad:
                session.run(None, {**good, "i": np.array([0, index, 1])})
            assert bad.value.node == "indexing"
            assert_same(session.run(None, good), expected)


def test_the_limit_trims_the_pool_and_then_fails_over():
    with session_with_fallback(gpu_mem_limit=100_000) as session:
        assert served_by(session, 8_000) == ("cuda",)
        assert served_by(session, 12_000) == ("cuda",)  # Only once the first blocks are given back.
        with pytest.warns(epkit.FallbackWarning, match="gpu_mem_limit"):
            assert served_by(session, 13_000) == ("cpu",)


def test_shrinking_the_arena_gives_the_free_blocks_back(stand_in):
    shrinking = epkit.RunOptions()
    shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    with session_with_fallback() as session:
        before = stand_in.bytes_in_use()
        for _ in range(2):
            for _ in range(3):  # Enough for a graph, which must not outlive its blocks.
                assert served_by(session, 8_000) == ("cuda",)
            assert stand_in.bytes_in_use() - before >= 64_000
            session.run(None, {"x": normal(8_000)}, shrinking)
            assert stand_in.bytes_in_use() - before < 512  # The pool's smallest block.


def test_a_full_device_trims_the_pool_and_then_fails_over(stand_in):
    with session_with_fallback() as session:
        assert served_by(session, 8_000) == ("cuda",)
        stand_in.leave_room_for(40_000)
        assert served_by(session, 12_000) == ("cuda",)
        with pytest.warns(epkit.FallbackWarning, match="no room for 80000 more bytes"):
            assert served_by(session, 20_000) == ("cpu",)


@pytest.mark.parametrize(
    "entry_point",
    ["cuStreamCreate", "cuMemcpyHtoDAsync", "cuLaunchKernel", "cuMemcpyDtoHAsync"],
)
def test_an_error_that_is_not_sticky_costs_one_run(stand_in, entry_point):
    with session_with_fallback() as session:
        stand_in.inject(entry_point, LAUNCH_OUT_OF_RESOURCES)
        with pytest.warns(epkit.FallbackWarning, match=entry_point):
            assert served_by(session, 4) == ("cpu",)
    with session_with_fallback() as session:
        assert served_by(session, 4) == ("cuda",)


def test_weights_that_do_not_fit_are_a_fallback_at_creation():
    model = text_model(
        "g (float[4] x) => (float[4] y) <float[4] w = {1, 2, 3, 4}> { y = Add(x, w) }"
    )
    with pytest.warns(epkit.FallbackWarning, match="gpu_mem_limit"):
        session = epkit.InferenceSession(model, providers=[("cuda", {"gpu_mem_limit": 8}), "cpu"])
    assert session.placement.counts == {"cpu": 1}


def test_a_sticky_error_fails_over_for_good(stand_in):
    lines, warnings = in_child("""
        session = epkit.InferenceSession(model, providers=["cuda", "cpu"])
        report(session)
        ctypes.CDLL("libcuda.so.1").stand_in_inject(b"cuStreamSynchronize", 700, 1, 1)
        report(session)
        report(epkit.InferenceSession(model, providers=["cuda", "cpu"]))
        print("CUDAExecutionProvider" in epkit.get_available_providers(), epkit.get_device())
    """)
    assert lines == ["cuda -2.0", "cpu -2.0", "cpu -2.0", "False CPU"]
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in warnings


def test_the_device_and_the_options_are_told_as_by_onnxruntime():
    assert epkit.get_device() == "GPU"
    with session_with_fallback(gpu_mem_limit=100_000) as session:
        options = session.get_provider_options()["CUDAExecutionProvider"]
    assert (options["device_id"], options["gpu_mem_limit"]) == ("0", "100000")


def test_asking_for_devices_leaves_fork_safe():
    lines, _ = in_child("""
        print("CUDAExecutionProvider" in epkit.get_available_providers(), flush=True)
        if os.fork() == 0:
            session = epkit.InferenceSession(model, providers=["cuda", "cpu"])
            report(session)
            if os.fork() == 0:
                report(session)
                os._exit(0)
            os.wait()
            os._exit(0)
        os.wait()
    """)
    assert lines == ["True", "cuda -2.0", "cpu -2.0"]


def test_without_a_driver_doctor_says_so_and_the_next_provider_serves(without_stand_in):
    script = """
        report(epkit.InferenceSession(model, providers=["cuda", "cpu"]))
        import subprocess, sys
        subprocess.run([sys.executable, "-m", "epkit_tools", "doctor"])
    """
    lines, warnings = in_child(script, without_stand_in)
    assert lines[0] == "cpu -2.0"
    assert "no NVIDIA driver" in warnings
    assert any(line.startswith("cuda: there is no NVIDIA driver") for line in lines)


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("STAND_IN_INIT_ERROR", "100", "sees no GPU"),
        ("STAND_IN_ARCHITECTURE", "75", "the kernels need sm_80"),
        ("STAND_IN_DRIVER_VERSION", "11080", "the driver is for CUDA 11.8"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_explained(stand_in, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    monkeypatch.setenv(
        "CUDA_VISIBLE_DEVICES", variable
    )  # A new value makes the provider ask again.
    assert cause in epkit.provider_status("cuda").unavailable.cause


def test_an_unknown_attribute_of_a_microsoft_operator_is_refused():
    model = text_model("g (float[1,2,8] x) => (y) { y = com.microsoft.Gelu <speed = 0> (x) }")
    with pytest.raises(epkit.Error, match=r"cuda.*unknown attribute 'speed'"):
        cuda_session(model)


def test_an_attribute_that_the_kernel_lacks_is_honoured_through_a_decomposition():
    def results(causal, open_session):
        model = text_model(f"""g (float[1,2,8] x, int32[1] last, int32[1] total) => (y) {{
            y = com.microsoft.GroupQueryAttention
                <num_heads = 1, kv_num_heads = 1, causal = {causal}>
                (x, x, x, "", "", last, total) }}""")
        x = np.linspace(-1, 1, 16, dtype=np.float32).reshape(1, 2, 8) ** 2 - 0.1
        feeds = {"x": x, "last": np.int32([1]), "total": np.int32([2])}
        return open_session(model).run(None, feeds)[0]

    def on_cpu(model):
        return epkit.InferenceSession(model, providers=["cpu"])

    assert not np.allclose(results(0, on_cpu), results(1, on_cpu), atol=1e-2)
    np.testing.assert_allclose(results(0, cuda_session), results(0, on_cpu), atol=1e-5)
