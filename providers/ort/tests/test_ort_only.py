"""Models that only onnxruntime can run."""

import os
import shutil
from unittest import mock

import numpy as np
import onnx
import pytest
from ort_mock import CPU
from ort_models import RANDOM, backends, parse

import epkit
from tests.systems import ON_X86_64

QNN = "QNNExecutionProvider"
NUMBERS = {"one": np.int32([1]), "beams": np.int32([3]), "penalty": np.float32([1])}


def assert_refused_with_the_remedy(model, options=None):
    with pytest.raises(epkit.UnsupportedModel, match="list the provider 'ort'"):
        epkit.InferenceSession(model, options)


def test_an_extension_operator_runs_between_two_of_our_partitions(require):
    with mock.patch.dict(os.environ):  # Its import would give later children a slow protobuf.
        library = require("onnxruntime_extensions").get_library_path()
    model = parse("""g (float[4] x) => (float[4] y) {
        [before] a = Neg(x)
        [custom] n, p = ai.onnx.contrib.NegPos(a)
        [after] y = Sub(p, n) }""")
    options = epkit.SessionOptions()
    options.register_custom_ops_library(library)
    assert_refused_with_the_remedy(model, options)
    for session in (
        epkit.InferenceSession(model, options, ["cpu", "ort"]),
        epkit.InferenceSession(model, None, ["cpu", ("ort", {"custom_ops": library})]),
    ):
        assert [each.provider for each in session.placement.partitions] == ["cpu", "ort", "cpu"]
        assert session.run(None, {"x": np.float32([1, -2, 3, -4])})[0].tolist() == [1, 2, 3, 4]
    with pytest.raises(epkit.UnsupportedModel, match="ort: onnxruntime does not know"):
        epkit.InferenceSession(model, providers=["cpu", "ort"])


def convolution():
    text = "g (float[1,16,8,8] x) => (float[1,16,6,6] y) { c = Conv(x, w) y = Relu(c) }"
    weight = RANDOM.standard_normal((16, 16, 3, 3), np.float32) / 12
    return parse(text, w=weight), {"x": RANDOM.standard_normal((1, 16, 8, 8), np.float32)}


def followed_by_negation(path):
    """Our CPU provider then needs the type of the model's output, which is no longer declared."""
    model = onnx.load(path)
    (output,) = model.graph.output
    model.graph.node.append(onnx.helper.make_node("Neg", [output.name], ["minus"], "negate"))
    output.name = "minus"
    return model


@pytest.mark.skipif(not ON_X86_64, reason="the layout is that of x86")
def test_a_model_in_onnxruntimes_blocked_layout(onnxruntime, tmp_path):
    model, feeds = convolution()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.onnx")
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    blocked = followed_by_negation(tmp_path / "m.onnx")
    assert_refused_with_the_remedy(blocked)
    session = epkit.InferenceSession(blocked, providers=["cpu", "ort"])
    assert session.placement.node("negate").provider == "cpu"
    np.testing.assert_allclose(session.run(None, feeds)[0], -expected, atol=1e-5)


def search(operator):
    """A decoder whose logits follow from the last token. Its body's names are also the model's."""
    rest = "beams, one, penalty, penalty" if operator == "BeamSearch" else "penalty"
    text = f"""g (int32[b,s] input_ids, int32[1] max_length) => (int64[] tokens) {{
        [search] found = com.microsoft.{operator}(input_ids, max_length, one, {rest}) <
            eos_token_id = 0, pad_token_id = 0, model_type = 0,
            decoder = decoder (
                int32[b,s] input_ids, int32[b,s] position_ids, int32[b,t] attention_mask,
                float[2,b,1,p,2] past_0
            ) => (float[b,s,40] logits, float[2,b,1,t,2] present_0) {{
                logits = Gather(table, input_ids)
                rows = Gather(keys, input_ids)
                new = Transpose<perm=[2,0,3,1,4]>(rows)
                present_0 = Concat<axis=3>(past_0, new)
            }}>
        [widen] tokens = Cast<to=7>(found) }}"""
    table, keys = (RANDOM.standard_normal(s, np.float32) for s in ((40, 40), (40, 2, 1, 2)))
    model = parse(text, **NUMBERS)
    (decoder,) = (each.g for each in model.graph.node[0].attribute if each.name == "decoder")
    decoder.initializer.extend(map(onnx.numpy_helper.from_array, (table, keys), ("table", "keys")))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def translation():
    """An encoder and a decoder in the form of T5, which share most of their names."""
    selves = "float[b,1,t,2] present_key_self_0, float[b,1,t,2] present_value_self_0"
    text = f"""g (int32[b,s] input_ids, int32[1] max_length) => (int64[b,1,n] tokens) {{
        [search] found = com.microsoft.BeamSearch(
            input_ids, max_length, one, beams, one, penalty, penalty) <
            eos_token_id = 0, pad_token_id = 0, decoder_start_token_id = 3, model_type = 1,
            encoder = encoder (
                int32[b,s] encoder_input_ids, int32[b,s] encoder_attention_mask,
                int32[b,1] decoder_input_ids
            ) => (
                float[b,1,40] logits, float[b,s,40] encoder_hidden_states, {selves},
                float[b,1,s,2] present_key_cross_0, float[b,1,s,2] present_value_cross_0
            ) {{
                logits = Gather(table, decoder_input_ids)
                encoder_hidden_states = Gather(table, encoder_input_ids)
                own = Gather(keys, decoder_input_ids)
                present_key_self_0 = Transpose<perm=[0,2,1,3]>(own)
                present_value_self_0 = Neg(present_key_self_0)
                other = Gather(keys, encoder_input_ids)
                present_key_cross_0 = Transpose<perm=[0,2,1,3]>(other)
                present_value_cross_0 = Neg(present_key_cross_0)
            }},
            decoder = decoder (
                int32[b,1] input_ids, int32[b,s] encoder_attention_mask,
                float[b,s,40] encoder_hidden_states,
                float[b,1,p,2] past_key_self_0, float[b,1,p,2] past_value_self_0,
                float[b,1,s,2] past_key_cross_0, float[b,1,s,2] past_value_cross_0
            ) => (float[b,1,40] logits, {selves}) {{
                alone = Gather(table, input_ids)
                context = ReduceMean(encoder_hidden_states, axis)
                logits = Add(alone, context)
                own = Gather(keys, input_ids)
                new = Transpose<perm=[0,2,1,3]>(own)
                present_key_self_0 = Concat<axis=2>(past_key_self_0, new)
                present_value_self_0 = Concat<axis=2>(past_value_self_0, new)
            }}>
        [widen] tokens = Cast<to=7>(found) }}"""
    table, keys = (RANDOM.standard_normal(s, np.float32) for s in ((40, 40), (40, 1, 2)))
    return parse(text, table=table, keys=keys, axis=np.int64([1]), **NUMBERS)


@pytest.mark.parametrize(
    "model",
    [search("BeamSearch"), search("GreedySearch"), translation()],
    ids=["beams", "greedy", "encoder and decoder"],
)
def test_a_search(onnxruntime, model):
    feeds = {"input_ids": np.int32([[5, 7]]), "max_length": np.int32([8])}
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert_refused_with_the_remedy(model)
    session = epkit.InferenceSession(model, providers=["cpu", "ort"])
    assert backends(session) == {"search": CPU, "widen": None}
    np.testing.assert_array_equal(session.run(None, feeds)[0], expected)
    assert len(set(expected.flat)) > 2


@pytest.fixture
def qnn(require):
    """Qualcomm's plugin, registered, and the options for its simulator."""
    if not ON_X86_64:
        pytest.skip("Qualcomm publishes its simulator only for x86-64")
    plugin = require("onnxruntime_qnn")
    assert epkit.provider_status("ort", {"provider": "qnn"}).usable
    return {"backend_path": plugin.get_qnn_htp_path(), "soc_model": "57"}


@pytest.mark.parametrize("embedded", [True, False])
def test_a_model_that_qualcomms_plugin_precompiled(onnxruntime, qnn, tmp_path, embedded):
    model, feeds = convolution()
    (exact,) = epkit.InferenceSession(model).run(None, feeds)
    (written := tmp_path / "written").mkdir()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_embed_mode", str(int(embedded)))
    options.add_session_config_entry("ep.context_file_path", str(written / "m.onnx"))
    options.add_provider_for_devices(
        [d for d in onnxruntime.get_ep_devices() if d.ep_name == QNN], qnn
    )
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert len(list(written.iterdir())) == (1 if embedded else 2)
    path = shutil.move(written, tmp_path / "moved") / "m.onnx"

    assert_refused_with_the_remedy(path)
    with pytest.raises(epkit.UnsupportedModel, match=r"precompiled by QNN.*option `provider`"):
        epkit.InferenceSession(path, providers=["ort"])
    for _ in ("compiled", "from the cache"):
        session = epkit.InferenceSession(path, providers=[("ort", {"provider": "qnn", **qnn})])
        assert set(backends(session).values()) == {QNN}
        np.testing.assert_allclose(session.run(None, feeds)[0], exact, atol=1e-2)


def test_qualcomms_plugin_shares_a_model_with_onnxruntimes_cpu(qnn):
    model = parse("""g (float[1,4,4] x) => (float[1] y) {
        [add] a = Add(x, x) [relu] r = Relu(a) [determinant] y = Det(r) }""")
    session = epkit.InferenceSession(model, providers=[("ort", {"provider": "qnn", **qnn})])
    assert backends(session) == {"add": QNN, "relu": QNN, "determinant": CPU}
    with session.profile() as profile:
        assert session.run(None, {"x": np.eye(4, dtype="f")[None]})[0] == pytest.approx(16)
    kernels = [event["args"] for event in profile.events if event.get("cat") == "Node"]
    assert [sorted(each["nodes"]) for each in kernels] == [["add", "relu"], ["determinant"]]


def test_qualcomms_simulator_is_never_used_unasked(qnn):
    assert QNN not in epkit.get_available_providers()
    with pytest.warns(epkit.FallbackWarning, match="'qnn' cannot be used"):
        epkit.InferenceSession(convolution()[0], providers=[QNN, CPU])
