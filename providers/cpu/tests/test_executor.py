"""The executor itself: instruction sets, the thread pool, memory and limits."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cpu_testing import assert_same, cpu_session, normal, run_cpu, text_model

import epkit
from epkit_cpu import _native
from tests.systems import needs_fork, not_on_windows

SQUARE = "g (float[N,N] x) => (float y) { y = MatMul (x, x) }"
PRELUDE = f"""
import os, sys, time
import numpy as np, onnx, epkit
sys.path.append({str(Path(__file__).parent)!r})
from process_memory import peak_bytes, resident_bytes

def session(graph, threads=0):
    options = epkit.SessionOptions()
    options.intra_op_num_threads = threads
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 18]>' + graph)
    return epkit.InferenceSession(model, options, providers=["cpu"], strict=True)

def square(running):
    assert (running.run(None, {{"x": np.ones((300, 300), "f")}})[0] == 300).all()

def name_of(task):
    try:
        return open(task + "/comm").read().strip()
    except OSError:  # A thread that has just ended.
        return None

def workers():
    tasks = [f"/proc/self/task/{{task}}" for task in os.listdir("/proc/self/task")]
    return [task for task in tasks if name_of(task) == "epkit-cpu"]

SQUARE = {SQUARE!r}
"""
needs_two_cores = pytest.mark.skipif(_native.pool_size() < 2, reason="the pool has no workers")


def in_child(script, **environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("isa", _native.instruction_sets()[1:])
def test_the_other_instruction_sets_pass_the_kernel_tests(isa, pytestconfig):
    tests = Path(__file__).with_name("kernel_tests.txt")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", f"@{tests}"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"EPKIT_CPU_ISA": isa},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:]


def test_an_unusable_instruction_set_is_named():
    script = """
        try:
            session(SQUARE)
        except epkit.Error as error:
            print(error)"""
    assert "EPKIT_CPU_ISA is 'mmx'" in in_child(script, EPKIT_CPU_ISA="mmx")


@needs_fork
@needs_two_cores
def test_one_pool_serves_all_sessions_sleeps_when_idle_and_is_rebuilt_after_fork():
    in_child("""
        from epkit_cpu._native import pool_size
        square(session(SQUARE, threads=1))
        assert not workers()
        first, second = session(SQUARE, threads=2), session(SQUARE, threads=2)
        square(first), square(second)
        for attempt in range(600):
            time.sleep(0.05)
            if [open(task + "/stat").read().split()[2] for task in workers()] == ["S"]:
                break
        else:
            raise AssertionError("the one worker never fell asleep")

        def square_with_a_worker():
            for attempt in range(600):
                square(first)
                if workers():
                    return True

        child = os.fork()
        if child == 0:
            os._exit(0 if square_with_a_worker() else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert square_with_a_worker()""")


def test_the_pool_follows_the_affinity_mask():
    script = """
        if sys.platform == "win32":
            import win32process
            process = win32process.GetCurrentProcess()
            allowed, _ = win32process.GetProcessAffinityMask(process)
            win32process.SetProcessAffinityMask(process, allowed & -allowed)
        else:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from epkit_cpu._native import pool_size
        print(pool_size())"""
    assert in_child(script) == "1\n"


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, (0, 0)),
        ("0::/a/b\n", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "800000 100000"}, (3, 0)),
        ("0::/gone\n", {"cpu.max": "50000 100000", "memory.max": "4096"}, (1, 4096)),
        (
            "4:cpu,cpuacct:/job\n3:memory:/job\n",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/job/cpu.cfs_quota_us": "200000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "8192",
            },
            (2, 8192),
        ),
    ],
)
def test_cgroup_limits(tmp_path, membership, files, limits):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _native.cgroup_limits(str(tmp_path / "membership"), str(tmp_path)) == limits


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan holds freed memory")
def test_memory_follows_what_is_live():
    script = """
        steps = " ".join(f"v{i + 1} = Concat <axis = 0> (v{i}, pad)" for i in range(100))
        chain = session(f"g (float[N] v0, float[M] pad) => (float v100) {{ {steps} }}")
        feeds = {"v0": np.ones(2 << 20, "f"), "pad": np.ones(100, "f")}
        before = peak_bytes()
        for run in range(3):
            chain.run(None, feeds)
        print((peak_bytes() - before) >> 20)"""
    assert int(in_child(script)) < 60  # MB, where each of the 100 values takes 8


@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitizer has replaced malloc")
def test_weights_are_given_back_whichever_thread_packed_them():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        layers = "".join(f"v{n + 1} = MatMul (v{n}, w{n})  " for n in range(16))
        graph = f"g (float[N, 512] v0) => (float v16) {{ {layers} }}"
        model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 18]>' + graph)
        for n in range(16):
            weights = np.full((512, 512), n, "f")
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{n}"))
        moving, sizes = epkit.InferenceSession(model, providers=["cpu"]), []
        for thread in [ThreadPoolExecutor(1) for _ in range(8)]:
            thread.submit(moving.set_providers, ["cpu"]).result()
            moving.run(None, {"v0": np.zeros((1, 512), "f")})
            sizes.append(resident_bytes())
        print((sizes[-1] - sizes[1]) >> 20)"""
    assert int(in_child(script)) < 32  # MiB. A copy for each thread would be 96.


NEGATION = "g (float[N] x) => (float y) { y = Neg (x) }"


@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitizer has replaced malloc")
@not_on_windows("Wine does not count page faults")
def test_a_growing_result_takes_the_pages_of_one_that_was_let_go():
    script = f"""
        import resource
        negation, x = session({NEGATION!r}), np.ones(11 << 20, "f")
        def faults(size):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            assert negation.run(None, {{"x": x[:size]}})[0][-1] == -1
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        print(*[faults((10 << 20) + step) for step in range(21)])"""
    _, *later = map(int, in_child(script).split())
    assert sum(later) < 100  # New memory would take 400 even in huge pages.


@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitizer has replaced malloc")
def test_the_memory_of_one_runs_results_is_kept_and_no_more():
    script = f"""
        negation, x = session({NEGATION!r}), np.ones(10 << 20, "f")
        def megabytes():
            return resident_bytes() >> 20
        before = megabytes()
        results = [negation.run(None, {{"x": x}})[0] for _ in range(6)]
        del results[1:]
        print(megabytes() - before)
        negation.close()
        assert (results.pop() == -1).all()
        print(megabytes() - before)"""
    while_open, closed = map(int, in_child(script).split())
    assert 70 < while_open < 100  # One result of 40 MB that is held, and one spare.
    assert closed < 10


def test_a_view_keeps_its_result_from_being_reused():
    x = normal(100_000)
    with cpu_session(text_model(NEGATION)) as session:
        views = [session.run(None, {"x": x * scale})[0][:5] for scale in range(4)]
    assert_same(views, [-x[:5] * scale for scale in range(4)], 0)


def test_concurrent_runs_of_different_shapes_keep_their_outputs():
    inputs = [normal(size, size) for size in range(1, 200, 3)] * 2
    with cpu_session(text_model(SQUARE)) as session, ThreadPoolExecutor(6) as threads:
        outputs = list(threads.map(lambda x: session.run(None, {"x": x})[0], inputs))
    assert_same(outputs, [x @ x for x in inputs], 1e-4)


def test_outputs_share_memory_with_nothing():
    graph = """g (float[N] x) => (float a, float b, float c, float d) {
        a = Identity (x)  b = Neg (x)  c = Identity (b)  d = Flatten (b) }"""
    x = normal(5)
    arrays = [x, *run_cpu(text_model(graph), {"x": x})]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        ([1 << 45], epkit.OutOfMemory),
        ([1 << 40, 1 << 40], epkit.InvalidInput),
        ([1] * 17, epkit.InvalidInput),
    ],
)
def test_an_impossible_tensor_is_an_error_and_the_session_goes_on(shape, error):
    model = text_model("g (int64[R] shape) => (float y) { [fill] y = ConstantOfShape (shape) }")
    with cpu_session(model) as session:
        with pytest.raises(error, match="'fill' on provider 'cpu'"):
            session.run(None, {"shape": np.int64(shape)})
        assert session.run(None, {"shape": np.int64([2])})[0].tolist() == [0, 0]
