"""Caches that are updated in place, and outputs that are written into bound buffers."""

import numpy as np
import onnx.parser
import pytest
from cpu_testing import assert_same, cpu_session, run_cpu

import epkit
from epkit_cpu._executable import CpuExecutable

ATTENTION = """g (float[B,S,32] q, float[B,S,16] k, float[B,S,16] v, float[B,2,P,8] past_k,
                  float[B,2,P,8] past_v, int32[B] last, int32 total)
    => (float[B,S,32] y, float[B,2,T,8] present_k, float[B,2,T,8] present_v {outputs}) {{
    y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
        q, k, v, past_k, past_v, last, total)
    {nodes}
}}"""
UNTOUCHED = np.float32(1e30)


def parsed(text):
    header = '<ir_version: 10, opset_import: ["": 24, "com.microsoft": 1]>'
    return onnx.parser.parse_model(header + text)


def run_bound(session, feeds, buffers):
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for output in session.get_outputs():
        if output.name in buffers:
            value = epkit.OrtValue.ortvalue_from_numpy(buffers[output.name])
            binding.bind_ortvalue_output(output.name, value)
        else:
            binding.bind_output(output.name)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def attention_feeds(random, past, fresh, caches):
    widths = {"q": 32, "k": 16, "v": 16}
    feeds = {name: random.standard_normal((2, fresh, n), np.float32) for name, n in widths.items()}
    total = np.array(past + fresh, np.int32)
    return feeds | caches | {"last": np.full(2, total - 1), "total": total}


@pytest.mark.parametrize("reads_shape", [False, True])
def test_attention_writes_only_the_new_rows_of_a_shared_cache(reads_shape):
    extra = (", int64[4] sizes", "sizes = Shape(past_k)") if reads_shape else ("", "")
    model = parsed(ATTENTION.format(outputs=extra[0], nodes=extra[1]))
    session, random = cpu_session(model), np.random.default_rng(0)
    shared = {name: np.full((2, 2, 40, 8), UNTOUCHED) for name in ("past_k", "past_v")}
    past = 0
    for fresh in (7, 1, 1, 5, 1):
        feeds = attention_feeds(random, past, fresh, shared)
        growing = {name: cache[:, :, :past].copy() for name, cache in shared.items()}
        expected = run_cpu(model, feeds | growing)
        buffers = {"present_k": shared["past_k"], "present_v": shared["past_v"]}
        y = run_bound(session, feeds, buffers)[0]
        past += fresh
        assert_same([y, *(cache[:, :, :past] for cache in shared.values())], expected[:3], 1e-6)
        assert all((cache[:, :, past:] == UNTOUCHED).all() for cache in shared.values())


@pytest.mark.parametrize("reader", ["Identity(past_k)", "Neg(past_k)"])
def test_a_cache_that_another_node_reads_is_not_overwritten_early(reader):
    model = parsed(ATTENTION.format(outputs=", float[B,2,P,8] old", nodes=f"old = {reader}"))
    caches = {name: np.ones((2, 2, 6, 8), np.float32) for name in ("past_k", "past_v")}
    feeds = attention_feeds(np.random.default_rng(1), 3, 1, caches)
    expected = run_cpu(model, feeds)
    results = run_bound(cpu_session(model), feeds, {"present_k": caches["past_k"]})
    assert_same(results, expected, 0)


def test_a_full_cache_is_an_error_and_stays_as_it_was():
    session = cpu_session(parsed(ATTENTION.format(outputs="", nodes="")))
    caches = {name: np.ones((2, 2, 3, 8), np.float32) for name in ("past_k", "past_v")}
    feeds = attention_feeds(np.random.default_rng(2), 3, 1, caches)
    with pytest.raises(epkit.InvalidInput, match=r"'present_k': expected .*3, 8\].*4, 8\]"):
        run_bound(session, feeds, {"present_k": caches["past_k"]})
    assert (caches["past_k"] == 1).all()


@pytest.mark.parametrize(
    ("node", "append_only"),
    [
        ("TensorScatter<axis=1>(state, update, at)", True),
        ("ScatterND(state, where, update)", True),
        ('ScatterND<reduction="add">(state, where, update)', False),
    ],
)
def test_a_scatter_declares_its_state(node, append_only, monkeypatch):
    model = parsed(f"""g (float[1,5,2] state, float[1,1,2] update) => (float[1,5,2] next) {{
        at = Constant<value = int64[1] {{3}}>()
        where = Constant<value = int64[1,1,2] {{0, 3}}>()
        next = {node}
    }}""")
    feeds = {"state": np.ones((1, 5, 2), np.float32), "update": np.float32([[[5, 6]]])}
    expected, seen, call = run_cpu(model, feeds), [], CpuExecutable.__call__

    def watched(self, inputs, context):
        seen.append((context.output_buffers[0] is feeds["state"], self.append_only_outputs))
        return call(self, inputs, context)

    monkeypatch.setattr(CpuExecutable, "__call__", watched)
    run_bound(cpu_session(model), feeds, {"next": feeds["state"]})
    assert_same([feeds["state"]], expected, 0)
    assert seen == [(True, [0] if append_only else [])]


def test_every_kind_of_output_reaches_its_buffer():
    model = parsed("""g (float[2,3] x) => (float[2,3] a, float[6] b, float[2,3] c, float[2,3] d) {
        flat = Constant<value = int64[1] {6}>()
        a = Neg(x)
        b = Reshape(a, flat)
        c = Identity(x)
        d = Add(a, a)
    }""")
    feeds = {"x": np.arange(6, dtype=np.float32).reshape(2, 3)}
    expected = run_cpu(model, feeds)
    buffers = {
        name: np.full_like(each, np.nan) for name, each in zip("abcd", expected, strict=True)
    }
    run_bound(cpu_session(model), feeds, buffers)
    assert_same(list(buffers.values()), expected, 0)
