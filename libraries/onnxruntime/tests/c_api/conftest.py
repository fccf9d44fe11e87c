"""Programs in C and C++, and the small models that they open by name."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import epkit_onnxruntime
from tests.systems import ON_WINDOWS

MODELS = {
    "relu": "g (float[n] x) => (float[n] y) { y = Relu (x) }",
    "described": """
        described (float[batch, 3] x, float[3] bias) => (float[batch, 3] sum, int64[2] shape)
        <float[3] bias = {1, 2, 3}> { sum = Add (x, bias)  shape = Shape (x) }""",
    "strings": "g (string[n] x) => (string[m] y) { y = Concat <axis = 0> (x, x) }",
    "narrow": """
        g (int4[3] x, float16[2] half, bool flag) => (float[3] y, int4[3] back, float16[2] same,
        bool other) <float scale = {2}, float wider = {4}, int4 zero = {0}> {
            y = DequantizeLinear (x, scale)  back = QuantizeLinear (y, wider, zero)
            same = Identity (half)  other = Not (flag) }""",
    "containers": """
        g (seq(float[]) list, map(int64, float) table, float[1, 2] scores, optional(float[1]) maybe)
        => (seq(float[]) longer, float[1, 3] dense, seq(map(string, float)) named, bool has) {
            longer = SequenceInsert (list, scores)
            dense = ai.onnx.ml.DictVectorizer <int64_vocabulary = [7, 8, 9]> (table)
            named = ai.onnx.ml.ZipMap <classlabels_strings = ["dog", "cat"]> (scores)
            has = OptionalHasElement (maybe) }""",
    "empty": """
        g () => (seq(int64[]) list, optional(float[1]) maybe) {
            list = SequenceEmpty <dtype = 7> ()
            maybe = Optional <type: type_proto = float[1]> () }""",
    "external": """
        g (float[2] x) => (float[2] y) <float[2] w = ["location": "absent.bin"]> {
            y = Mul (x, w) }""",
    "cache": """
        g (float[1, 1, 64] q, float[1, 1, 64] k, float[1, 1, 64] v, float[1, 1, n, 64] keys,
           float[1, 1, n, 64] values, int32[1] last, int32 total)
        => (float[1, 1, 64] y, float[1, 1, m, 64] new_keys, float[1, 1, m, 64] new_values) {
            y, new_keys, new_values = com.microsoft.GroupQueryAttention
                <num_heads = 1, kv_num_heads = 1> (q, k, v, keys, values, last, total) }""",
    "endless": """
        g (float[1] x) => (float[1] y) <int64 turns = {4000000000000}, bool yes = {1}> {
            y = Loop (turns, yes, x) <body = turn (int64 i, bool go, float[1] a)
                => (bool again, float[1] b) { again = Identity (go)  b = Neg (a) }> }""",
}
HEADER = """<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "com.microsoft": 1],
    producer_name: "tests", domain: "here", model_version: 7, doc_string: "A model",
    metadata_props: ["colour": "red", "size": "größe"]>"""


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, text in MODELS.items():
        onnx.save(onnx.parser.parse_model(HEADER + text), folder / f"{name}.onnx")
    return folder


@pytest.fixture(scope="session")
def library_folders():
    """By program, for Windows, where a program cannot say where its library is."""
    return {}


@pytest.fixture(scope="session")
def build(onnxruntime_headers, library_folders, tmp_path_factory):
    """Compiles a program of this folder on onnxruntime's headers, and links it with a library."""

    def take_cross_compiled(name, library):
        program = Path(os.environ["EPKIT_TEST_PROGRAMS"], f"{name}.exe")
        library_folders[program] = Path(library).parent
        return program

    def compile_and_link(name, library):
        folder, ours = tmp_path_factory.mktemp(name), epkit_onnxruntime.get_c_library_path()
        compiler = [*filter(None, [os.environ.get("CMAKE_CXX_COMPILER_LAUNCHER")]), "c++"]
        source = Path(__file__).with_name(f"{name}.cpp")
        includes = ["-isystem", onnxruntime_headers, "-I", Path(ours).parents[1] / "include"]
        flags = ["-std=c++20", "-Wall", "-Werror", "-pthread", *includes]
        subprocess.run([*compiler, *flags, "-c", source, "-o", folder / "main.o"], check=True)
        # RPATH, unlike RUNPATH, yields to nothing but preloading.
        found = f"-Wl,--disable-new-dtags,--allow-shlib-undefined,-rpath,{Path(library).parent}"
        subprocess.run(["c++", "main.o", library, found, "-o", name], cwd=folder, check=True)
        return folder / name

    return take_cross_compiled if ON_WINDOWS else compile_and_link


@pytest.fixture(scope="session")
def run(models, library_folders):
    """Runs a command beside the models. `under` has flags for `epkit exec`, to run it so."""
    usual = {"ORT_DISABLE_TELEMETRY": "1", "EPKIT_CACHE_DIR": models / "cache"}

    def run_command(*command, under=None, status=0, **variables):
        if folder := library_folders.get(command[0]):
            variables["PATH"] = f"{folder};{os.environ['PATH']}"
        if under is not None:
            command = (sys.executable, "-m", "epkit_tools", "exec", *under, "--", *command)
        done = subprocess.run(
            command,
            cwd=models,
            env=os.environ | {name: str(value) for name, value in (usual | variables).items()},
            capture_output=True,
            encoding="utf-8",
            errors="backslashreplace",
            timeout=300,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run_command
