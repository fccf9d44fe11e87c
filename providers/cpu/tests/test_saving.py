"""Programs as bytes. `run_cpu` also restores every model with weights that other tests run."""

import json
import os
import random
import subprocess
import sys

import numpy as np
import onnx
import pytest
from cpu_testing import cpu_session, node_model, normal, text_model

import epkit
import epkit.cache
import epkit_cpu
from core.tests.cache.providers import index_of, resealed
from epkit._artifacts.compiled_file import CompiledFile
from epkit_cpu import _native, _saving

pytestmark = pytest.mark.filterwarnings("error::epkit.errors.CompileWarning")


def integers(*shape, dtype=np.int8):
    return np.random.default_rng(shape).integers(0, 100, shape).astype(dtype)


def texts(*items):
    return np.array(items, object)


def packing(op, x, weights, *rest, **attributes):
    constant = range(1, 2 + len(rest))
    return (*node_model(op, x, weights, *rest, constant=constant, **attributes), weights)


PACKING = {
    "product": packing("MatMul", normal(3, 70), normal(70, 45)),
    "convolution": packing("Conv", normal(1, 6, 9, 9), normal(10, 3, 3, 2), normal(10), group=2),
    "3x3 convolution": packing("Conv", normal(1, 64, 30, 30), normal(64, 64, 3, 3), normal(64)),
    "transposed": packing("ConvTranspose", normal(1, 6, 9), normal(6, 10, 4)),
    "integer product": packing("MatMulInteger", integers(3, 70, dtype="u1"), integers(70, 45)),
    "integer convolution": packing(
        "ConvInteger", integers(1, 8, 6, 6, dtype="u1"), integers(9, 8, 3, 3, dtype="u1")
    ),
    "LSTM": packing("LSTM", normal(2, 1, 30), normal(1, 80, 30), normal(1, 80, 20)),
    "GRU": packing("GRU", normal(2, 1, 30), normal(1, 60, 30), normal(1, 60, 20)),
    "integer LSTM": packing(
        "com.microsoft.DynamicQuantizeLSTM",
        normal(2, 1, 30),
        integers(1, 30, 80),
        integers(1, 20, 80),
        *[None] * 5,
        *[np.float32([0.01]), np.int8([0])] * 2,
        hidden_size=20,
    ),
    "4 bits": packing(
        "com.microsoft.MatMulNBits",
        normal(2, 64),
        integers(20, 2, 16, dtype="u1"),
        normal(40),
        K=64,
        N=20,
        bits=4,
        block_size=32,
    ),
}


def program_in(path):
    return CompiledFile(path).container.section(0)


@pytest.fixture
def reopened(tmp_path, monkeypatch):
    """Compiles a model, and gives the outputs before and after. Nothing may be lowered again."""

    def run(model, feeds):
        expected = cpu_session(model).run(None, feeds)
        epkit.compile(model, tmp_path / "model.epkit", providers=["cpu"], strict=True)
        monkeypatch.setattr("epkit_cpu._compiler.compile_graph", None)
        return epkit.InferenceSession(tmp_path / "model.epkit").run(None, feeds), expected

    return run


@pytest.mark.parametrize("name", PACKING)
def test_packed_weights_take_the_place_of_the_originals(name, reopened, tmp_path):
    model, feeds, weights = PACKING[name]
    np.testing.assert_equal(*reopened(model, feeds))
    saved = bytes(program_in(tmp_path / "model.epkit"))
    assert b'"replaced"' in saved
    assert weights.tobytes() not in saved


@pytest.mark.parametrize(
    "case",
    [
        node_model("StringSplit", texts("a-b", "c"), outputs=2, delimiter="-"),
        node_model("StringConcat", texts("a"), texts("é"), constant=[1]),
        node_model("StringNormalizer", texts("A", "b"), stopwords=["a"]),
        node_model("RegexFullMatch", texts("ab", "b"), pattern="a+b"),
        node_model(
            "LSTM",
            *(normal(*shape, dtype="f8") for shape in [(2, 1, 3), (1, 8, 3), (1, 8, 2)]),
            constant=[1, 2],
        ),
        node_model("LeakyRelu", normal(4), alpha=float("inf")),
        node_model("Add", normal(0, 2, dtype="f2"), normal(0, 2, dtype="f2"), constant=[1]),
        (
            text_model("""g (float[2] x, bool c) => (float[2] y) <float[2, 2] w = {1, 2, 3, 4}> {
                y = If(c) <then_branch = a () => (float[2] p) { p = MatMul(x, w) },
                           else_branch = b () => (float[2] q) { q = Neg(x) }>
            }"""),
            {"x": normal(2), "c": np.array(True)},
        ),
    ],
    ids=lambda case: case[0].graph.node[0].op_type,
)
def test_every_kind_of_step_is_restored(case, reopened):
    np.testing.assert_equal(*reopened(*case))


def test_damaged_bytes_are_refused(tmp_path):
    epkit.compile(PACKING["product"][0], tmp_path / "model.epkit", providers=["cpu"])
    intact, target = program_in(tmp_path / "model.epkit"), epkit_cpu._choose_device().identity
    _saving.load(intact, target)
    with pytest.raises(epkit.CompileError, match="another build"):
        _saving.load(intact, target[:-1])
    chance = random.Random(5)
    index_end = _saving._HEADER.size + _saving._HEADER.unpack_from(intact)[2]
    for _ in range(200):
        with pytest.raises(epkit.CompileError):
            _saving.load(intact[: chance.randrange(len(intact) - 64)], target)
        damaged = bytearray(intact)
        damaged[chance.randrange(index_end)] ^= 0x80
        with pytest.raises(epkit.CompileError):
            _saving.load(memoryview(damaged), target)


def load_index(program, arrays=(), storage=b""):
    index = json.dumps({"arrays": arrays, "program": program}).encode()
    header = _saving._HEADER.pack(_saving._MAGIC, b"target", len(index))
    return _saving.load(memoryview(header + index + storage), "target")


@pytest.mark.parametrize(
    "program", [[2**24, [], []], [1, [["Split", {}, [0], 2**24, ["node"], []]], []]]
)
def test_absurd_counts_are_refused_before_they_take_memory(program):
    with pytest.raises(epkit.CompileError, match="16777216 operands"):
        load_index(program)


def in_new_process(script, **environment):
    command = [sys.executable, "-c", f"import sys, epkit, numpy as np\n{script}"]
    return subprocess.run(
        command, env=os.environ | environment, text=True, capture_output=True, check=True
    )


def test_a_second_start_maps_its_weights_and_imports_neither_onnx_nor_the_compiler(tmp_path):
    model, _ = node_model("MatMul", normal(1, 600), np.ones((600, 1200), "f"), constant=[1])
    onnx.save(model, tmp_path / "model.onnx")
    epkit.InferenceSession(tmp_path / "model.onnx").close()
    printed = in_new_process(f"""
import os
mapped = []  # Windows has no list of what is mapped.
def note(event, arguments):
    if event == "mmap.__new__":
        mapped.append(arguments[1] or os.fstat(arguments[0]).st_size)
sys.addaudithook(note)
session = epkit.InferenceSession({str(tmp_path / "model.onnx")!r})
print(session.run(None, dict(x0=np.ones((1, 600), "f")))[0].max(), session.last_run.providers)
slow = ("onnx", "google", "importlib_metadata", "epkit_cpu._compiler", "epkit._planning.planner")
print([name for name in sys.modules if name.startswith(slow)])
if sys.platform == "win32":
    print(any(size >= 600 * 1200 * 2 for size in mapped))  # Ones are kept as halves.
else:
    print({epkit.cache.entries()[0].key!r} in open("/proc/self/maps").read())
""")
    assert printed.stdout.splitlines() == ["600.0 ('cpu',)", "[]", "True"]


def test_the_bytes_hold_nothing_of_the_heap_and_suit_one_instruction_set(tmp_path):
    for number, (model, *_) in enumerate(PACKING.values()):
        onnx.save(model, tmp_path / f"{number}.onnx")
        epkit.compile(tmp_path / f"{number}.onnx", tmp_path / f"{number}.here")
    script = f"""
for n in range({len(PACKING)}):
    epkit.compile(f"{tmp_path.as_posix()}/{{n}}.onnx", f"{tmp_path.as_posix()}/{{n}}.there")
"""
    in_new_process(script, MALLOC_PERTURB_="165")
    for here in tmp_path.glob("*.here"):
        assert here.read_bytes() == here.with_suffix(".there").read_bytes()

    in_use = epkit_cpu._choose_device().name
    for other in [name for name in _native.instruction_sets() if f"({name})" not in in_use][:1]:
        script = f"epkit.InferenceSession('{tmp_path.as_posix()}/0.here')"
        assert "compiled again" in in_new_process(script, EPKIT_CPU_ISA=other).stderr


@pytest.mark.parametrize(("inputs", "output_count"), [([], 1), ([0], 0)])
def test_a_view_without_an_input_or_an_output_is_refused(inputs, output_count):
    program = [1, [["Flatten", {"axis": 1}, inputs, output_count, ["node"], []]], [0]]
    with pytest.raises(epkit.CompileError, match="a view needs an input and an output"):
        load_index(program)


@pytest.mark.parametrize("offset", [-64, 2**63 - 1])
def test_an_array_outside_the_bytes_is_refused(offset):
    with pytest.raises(epkit.CompileError, match=f"starts at byte {offset}"):
        load_index([0, [], [{"array": 0}]], [[1, [4], offset]], bytes(128))


def test_a_cached_plan_that_does_not_fit_its_program_is_passed_over():
    graph = "g (float[2] x) => (float[2] y, float[2] z) { y = Neg (x)  z = Abs (x) }"
    model = text_model(graph).SerializeToString()
    cpu_session(model).close()
    (entry,) = epkit.cache.folder().iterdir()
    index = index_of(entry.read_bytes())
    _, _, outputs, _ = index["contents"]["plan"]["steps"][0]
    outputs.pop()
    entry.write_bytes(resealed(entry.read_bytes(), index))
    with cpu_session(model) as session:
        np.testing.assert_equal(session.run(None, {"x": np.float32([1, -2])}), [[-1, 2], [1, 2]])
