"""Caches that slide, are quantized, are shared with the past, or follow the beams of a search."""

import ml_dtypes
import numpy as np
import pytest
from cpu_testing import assert_same, cpu_session, examples, normal, run_cpu, run_onnxruntime
from decoder_testing import int32, microsoft_model, run_both_ways, run_in_place
from hypothesis import given, strategies as st

import epkit

HEADS, SHARED, SIZE = 4, 2, 32
GROUPED = {"num_heads": HEADS, "kv_num_heads": SHARED, "outputs": 3}
CACHES = {"y1": "x3", "y2": "x4"}
ROTATION = normal(64, SIZE // 2), normal(64, SIZE // 2, seed=1)


def grouped_qkv(batch, tokens, seed=0):
    counts = enumerate((HEADS, SHARED, SHARED))
    return [normal(batch, tokens, heads * SIZE, seed=3 * seed + i) for i, heads in counts]


def resident(tokens, capacity, window):
    """How many rows of a sliding cache are in use."""
    evicted = capacity - window + 1
    return tokens if tokens <= capacity else tokens - evicted * -((capacity - tokens) // evicted)


def cache_format(bits, per_channel):
    """The type and the width of a row, the two scales, and the attributes."""
    if not bits:
        return np.float32, SIZE, (None, None), {}
    shape, mode = ((1, SHARED, 1, SIZE), "PER_CHANNEL") if per_channel else ((1,), "PER_TENSOR")
    scales = [(2 + np.abs(normal(*shape, seed=seed))) / 2 ** (bits - 1) for seed in range(2)]
    attributes = {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": bits}
    return np.int8 if bits == 8 else np.uint8, SIZE * bits // 8, scales, attributes


@examples(40)
@given(
    chunks=st.lists(st.sampled_from([1, 1, 2, 5, 13]), min_size=3, max_size=4),
    sliding=st.sampled_from([None, (4, 4), (7, 4), (3, 1)]),
    bits=st.sampled_from([0, 0, 4, 8]),
    per_channel=st.booleans(),
    with_bias=st.booleans(),
)
def test_a_cache_from_step_to_step(chunks, sliding, bits, per_channel, with_bias):
    capacity, window = sliding or (60, -1 if per_channel else 6)
    dtype, width, scales, attributes = cache_format(bits, per_channel)
    attributes |= {"local_window_size": window, "sliding_window_cache": int(bool(sliding))}
    caches, total = [np.zeros((1, SHARED, capacity, width), dtype)] * 2, 0
    for step, tokens in enumerate(chunks):
        total += tokens
        bias = normal(1, HEADS, tokens, total) if with_bias else None
        lengths = int32(total - 1), np.int32(total)
        inputs = *grouped_qkv(1, tokens, step), *caches, *lengths, *ROTATION, None, bias, None
        model, feeds = microsoft_model(
            "GroupQueryAttention", *inputs, *scales, do_rotary=1, **GROUPED, **attributes
        )
        y, *caches = run_onnxruntime(model, feeds)
        rows = resident(total, capacity, window) if sliding else total
        for actual in run_cpu(model, feeds), run_in_place(model, feeds, CACHES):
            assert_same(actual[0], y, 1e-4)
            for got, wanted in zip(actual[1:], caches, strict=True):
                assert got.shape == wanted.shape
                assert_same(got[:, :, :rows], wanted[:, :, :rows])


@pytest.mark.parametrize("sliding", [0, 1])
@pytest.mark.parametrize(("tokens", "valid"), [(1, [1, 0, 1]), (9, [9, 0, 3])])
def test_padded_chunks_of_sequences_with_different_lengths(sliding, tokens, valid):
    totals, capacity = int32(20, 11, 3), 6 if sliding else 32
    caches = [normal(3, SHARED, capacity, SIZE, seed=seed) for seed in range(2)]
    inputs = *grouped_qkv(3, tokens), *caches, totals - 1, np.int32(32), *ROTATION
    inputs += None, normal(3, 1, tokens, 32), *[None] * 5, int32(*valid)
    options = {"do_rotary": 1, "local_window_size": 4, "sliding_window_cache": sliding}
    model, feeds = microsoft_model("GroupQueryAttention", *inputs, **GROUPED, **options)
    expected = run_onnxruntime(model, feeds)
    for actual in run_cpu(model, feeds), run_in_place(model, feeds, CACHES):
        for entry, (total, count) in enumerate(zip(totals, valid, strict=True)):
            assert_same(actual[0][entry, :count], expected[0][entry, :count], 2e-5)
            rows = resident(total, capacity, 4)
            for got, wanted in zip(actual[1:], expected[1:], strict=True):
                assert_same(got[entry, :, :rows], wanted[entry, :, :rows])


def one_step(*more, tokens=3, total=8, capacity=10, qkv=None, **attributes):
    caches = [normal(1, SHARED, capacity, SIZE, seed=seed) for seed in range(2)]
    inputs = *(qkv or grouped_qkv(1, tokens)), *caches, int32(total - 1), np.int32(total), *more
    return microsoft_model("GroupQueryAttention", *inputs, **GROUPED | attributes)


@pytest.mark.parametrize("mode", [1, 2])
@pytest.mark.parametrize("attributes", [{}, {"local_window_size": 3, "softcap": 1.5}])
def test_the_scores_as_an_output(mode, attributes):
    more = None, None, None, normal(1, 1, 3, 8), normal(HEADS)
    model, feeds = one_step(*more, outputs=4, qk_output=mode, **attributes)
    assert_same(run_cpu(model, feeds)[::3], run_onnxruntime(model, feeds)[::3])


def test_queries_and_keys_are_normalized_before_they_are_rotated():
    """onnxruntime has this only on GPUs, so the oracle gets normalised inputs."""
    (q, k, v), weights = grouped_qkv(1, 3), [normal(SIZE, seed=seed) for seed in range(2)]

    def normalized(x, weight, epsilon):
        heads = x.reshape(-1, SIZE)
        mean_square = np.square(heads).mean(-1, keepdims=True)
        return (heads / np.sqrt(mean_square + epsilon) * weight).reshape(x.shape)

    qkv = normalized(q, weights[0], 0.5), normalized(k, weights[1], 0.25), v
    expected = run_onnxruntime(*one_step(*ROTATION, qkv=qkv, capacity=5, do_rotary=1))
    options = {"capacity": 5, "do_rotary": 1, "qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.25}
    assert_same(run_cpu(*one_step(*ROTATION, *[None] * 5, *weights, **options)), expected)


# Two layouts of four blocks: a band, and the first block with the diagonal.
BLOCK_ROWS = np.int32([[0, 1, 3, 5, 7], [0, 1, 3, 5, 7]])
BLOCK_COLUMNS = np.int32([[0, 0, 1, 1, 2, 2, 3, -1], [0, 0, 1, 0, 2, 0, 3, -1]])


def sparse_step(tokens, totals, rows=BLOCK_ROWS, columns=BLOCK_COLUMNS):
    caches = [normal(len(totals), SHARED, 64, SIZE, seed=seed) for seed in range(2)]
    lengths = np.int32(max(totals)), int32(*totals)
    inputs = *grouped_qkv(len(totals), tokens), *caches, rows, columns, *lengths, *ROTATION
    return microsoft_model("SparseAttention", *inputs, sparse_block_size=16, do_rotary=1, **GROUPED)


@pytest.mark.parametrize(("tokens", "totals"), [(55, [55, 55]), (1, [50, 50]), (1, [33])])
def test_sparse_attention(tokens, totals):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, feeds = sparse_step(tokens, totals)
    actual = run_in_place(model, feeds, CACHES)
    assert_same(run_cpu(model, feeds)[0], actual[0], 0)
    # onnxruntime's kernel runs only in place.
    session = onnxruntime.InferenceSession(model.SerializeToString())
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    for present, past in CACHES.items():
        binding.bind_ortvalue_output(present, values[past])
    session.run_with_iobinding(binding)
    assert_same(actual, binding.copy_outputs_to_cpu(), 2e-5)


def test_sparse_attention_of_sequences_with_different_lengths():
    """onnxruntime gets the shorter one wrong, so each is compared with a batch of its own."""
    model, feeds = sparse_step(1, [50, 33])
    together = run_cpu(model, feeds)[0]
    for entry, total in enumerate(feeds["x8"]):
        alone = {f"x{index}": feeds[f"x{index}"][[entry]] for index in (0, 1, 2, 3, 4, 8)}
        assert_same(together[[entry]], run_cpu(model, feeds | alone | {"x7": np.array(total)})[0])


def shared_inputs(tokens, past):
    """Queries, keys and values; a bias, a mask and a bias of the scores; and the two buffers."""
    mask = (normal(4, past + tokens) > -0.7).astype(np.int32)
    mask[:, 0] = 1
    return (
        [normal(4, tokens, 24, seed=seed) for seed in range(3)],
        (normal(72), mask, normal(1, 3, tokens, past + tokens)),
        [normal(4, 3, 12, 8, seed=seed) for seed in range(2)],
    )


BEAM_SOURCES = (normal(2, 2, 12) > 0).astype(np.int32)


@pytest.mark.parametrize(
    ("tokens", "past", "beams"), [(1, 0, False), (1, 5, False), (1, 5, True), (5, 3, False)]
)
def test_multi_head_attention_with_shared_buffers(tokens, past, beams):
    qkv, extras, buffers = shared_inputs(tokens, past)
    inputs = *qkv, *extras, *buffers, int32(past), BEAM_SOURCES if beams else None
    options = {"num_heads": 3, "outputs": 3, "unidirectional": int(tokens > 1)}
    model, feeds = microsoft_model("MultiHeadAttention", *inputs, **options)
    actual = run_both_ways(model, feeds, {"y1": "x6", "y2": "x7"})
    assert_same(actual, run_onnxruntime(model, feeds))


@pytest.mark.parametrize("beams", [False, True])
def test_decoder_masked_self_attention(beams):
    qkv, (bias, mask, score_bias), buffers = shared_inputs(1, 5)
    search = (int32(2), BEAM_SOURCES) if beams else (None, None)
    rest = mask, score_bias, *buffers, int32(5), *search, bias
    options = {"num_heads": 3, "outputs": 4, "past_present_share_buffer": 1, "output_qk": 1}
    model, feeds = microsoft_model("DecoderMaskedMultiHeadAttention", *qkv, *rest, **options)
    actual = run_both_ways(model, feeds, {"y1": "x5", "y2": "x6"})
    assert_same(actual, run_onnxruntime(model, feeds))
    packed = np.concatenate(qkv, -1), None, None
    model, feeds = microsoft_model("DecoderMaskedMultiHeadAttention", *packed, *rest, **options)
    assert_same(run_cpu(model, feeds), actual, 0)


def test_decoder_masked_cross_attention():
    (q, _, _), (bias, mask, _), encoded = shared_inputs(1, 11)
    inputs = q, *encoded, mask, *[None] * 6, bias
    model, feeds = microsoft_model("DecoderMaskedMultiHeadAttention", *inputs, num_heads=3)
    assert_same(run_cpu(model, feeds), run_onnxruntime(model, feeds))


def test_projected_attention_with_a_shared_buffer():
    """onnxruntime has this only on GPUs, so the oracle's cache grows."""
    inputs, buffer = (normal(2, 3, 10), normal(10, 36) / 3, normal(36), None), normal(2, 2, 3, 9, 4)
    options = {"num_heads": 3, "outputs": 2, "unidirectional": 1}
    growing = microsoft_model("Attention", *inputs, buffer[:, :, :, :4].copy(), **options)
    y, grown = run_onnxruntime(*growing)
    model, feeds = microsoft_model(
        "Attention", *inputs, buffer, None, int32(4), past_present_share_buffer=1, **options
    )
    expected = [y, np.concatenate([grown, buffer[:, :, :, 7:]], 3)]
    assert_same(run_both_ways(model, feeds, {"y1": "x4"}), expected)


def shared_step(past, sources=None):
    qkv, _, buffers = shared_inputs(1, 0)
    inputs = *qkv, None, None, None, *buffers, int32(past), sources
    return microsoft_model("MultiHeadAttention", *inputs, num_heads=3, outputs=3)


SLIDING = {"sliding_window_cache": 1, "local_window_size": 4}
QUANTIZED = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
BAD_STEPS = {
    "cannot hold a window": one_step(capacity=3, **SLIDING),
    "positive local_window_size": one_step(sliding_window_cache=1),
    "cannot be combined": one_step(outputs=4, qk_output=1, **SLIDING),
    "bias of .* does not fit 30 keys": one_step(
        None, None, None, normal(1, 1, 3, 10), total=30, **SLIDING
    ),
    "must hold integers": one_step(**QUANTIZED),
    "needs input 15": one_step(*[None] * 7, normal(SIZE)),
    "must have 32 elements": one_step(*[None] * 7, normal(SIZE), normal(3)),
    "query_seqlens is 4": one_step(*[None] * 9, int32(4)),
    "block_col_indices has 9": sparse_step(1, [50], columns=np.full((2, 8), 9, np.int32)),
    "block_row_indices must rise": sparse_step(1, [50], rows=BLOCK_ROWS * 2),
    "longer than the layout": sparse_step(1, [50], rows=BLOCK_ROWS[:, :4].copy()),
    "after 12 tokens": shared_step(12),
    "after -1 tokens": shared_step(-1),
    "names beam 2 of 2": shared_step(5, BEAM_SOURCES + 1),
    "does not fit 4 beams": shared_step(5, BEAM_SOURCES[:1]),
}


@pytest.mark.parametrize("cause", BAD_STEPS)
def test_bad_input(cause):
    with pytest.raises(epkit.Error, match=cause):
        run_cpu(*BAD_STEPS[cause])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("fresh", [1, 9])
def test_a_cache_of_halves_is_updated_in_place(dtype, fresh):
    def model_in(of_type):
        parts = [normal(1, fresh, heads * 24, seed=i) for i, heads in enumerate((4, 2, 2))]
        pasts = [normal(1, 2, 40, 24, seed=seed) for seed in (3, 4)]
        for past in pasts:
            past[:, :, 11:] = 0
        floats = (each.astype(dtype).astype(of_type) for each in (*parts, *pasts))
        lengths = int32(10 + fresh), int32(11 + fresh)
        heads = {"num_heads": 4, "kv_num_heads": 2}
        return microsoft_model("GroupQueryAttention", *floats, *lengths, outputs=3, **heads)

    y, *presents = run_both_ways(*model_in(dtype), {"y1": "x3", "y2": "x4"})
    expected, *caches = (each.astype(dtype) for each in run_onnxruntime(*model_in(np.float32)))
    assert_same(y, expected, 1e-2)
    assert_same(presents, caches, 0)
    assert kernels_on_caches(*model_in(dtype)) == ["GroupQueryAttention"]


def kernels_on_caches(model, feeds):
    with cpu_session(model) as session, session.profile() as profile:
        session.run(None, feeds)
    steps = (event["args"] for event in profile.events if event.get("cat") == "Node")
    return [step["kernel"] for step in steps if "[1, 2, 40, 24]" in str(step)]
