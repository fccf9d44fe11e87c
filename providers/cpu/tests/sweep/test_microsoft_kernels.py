"""The kernels that only com.microsoft's operators use."""

import numpy as np
from sweep_testing import sweeps

ELEMENTS = 1 << 20
PRODUCTS = 1 << 25


@sweeps(PRODUCTS)
def test_codebook_product(trial, rows, depth, columns):
    count = depth * columns
    trial.check(
        f"y = com.microsoft.MatMulBnb4 <K = {depth}, N = {columns}, block_size = 64,"
        f"quant_type = {trial.pick(0, 1)}> (a, b, largest)",
        {"a": trial.floats(rows, depth)},
        {"b": trial.codes(-(-count // 2)), "largest": trial.floats(-(-count // 64))},
    )


@sweeps(ELEMENTS)
def test_product_with_uneven_groups(trial, depth, columns):
    blocks = -(-depth // 32)
    trial.check(
        f"y = com.microsoft.MatMulNBits <K = {depth}, N = {columns}, block_size = 32>"
        '(a, b, steps, "", groups)',
        {"a": trial.floats(3, depth)},
        {"b": trial.codes(columns, blocks, 16), "steps": trial.floats(columns, blocks)},
        groups=trial.integers(blocks, depth, dtype=np.int32),
    )


@sweeps(ELEMENTS)
def test_gathering_packed_rows(trial, tokens, width):
    blocks = -(-width // 32)
    trial.check(
        f"y = com.microsoft.GatherPacked <K = {32 * blocks}, packed_type = 2, output_dtype = 1>"
        "(table, ids)",
        {"ids": trial.integers(50, tokens)},
        {"table": trial.codes(50, 18 * blocks) & 0b10111111},
    )


@sweeps(1 << 14)
def test_inverse(trial, batch, size):
    size = min(size, 256 + size % 2)
    x = trial.floats(min(batch, 1 + 4096 // size), size, size) + 3 * size**0.5 * np.eye(size)
    trial.check("y = com.microsoft.Inverse (x)", {"x": np.float32(x)})


@sweeps(ELEMENTS // 4)
def test_unfolding(trial, rows, columns):
    axis, step = trial.pick(0, 1), trial.pick(1, 3)
    size = min(7, (rows, columns)[axis])
    trial.check(
        f"y = com.microsoft.UnfoldTensor <dim = {axis}, size = {size}, step = {step}> (x)",
        {"x": trial.floats(rows, columns)},
    )


@sweeps(ELEMENTS // 8)
def test_cropping(trial, boxes, channels, height, width):
    trial.check(
        "y = com.microsoft.CropAndResize (x, boxes, images, size)",
        {
            "x": trial.floats(2, channels, height, width),
            "boxes": trial.floats(boxes, 4, scale=0.3) + 0.5,
        },
        images=trial.integers(2, boxes, dtype=np.int32),
        size=np.int32([3, 7]),
        tolerance=2e-3,
    )


@sweeps(ELEMENTS)
def test_masked_pool(trial, channels, height, width):
    mask = np.int32(trial.integers(8, 1, 1, height, width) > 0)
    mask[..., 0, 0] = 1
    trial.check(
        "y = com.microsoft.MaxpoolWithMask"
        "<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x, mask)",
        {"x": trial.floats(1, channels, height, width), "mask": mask},
        tolerance=0,
    )


@sweeps(ELEMENTS)
def test_time_warping(trial, tokens, frames):
    trial.check(
        "y = com.microsoft.DynamicTimeWarping (x)", {"x": trial.floats(tokens, frames)}, tolerance=0
    )


@sweeps(ELEMENTS // 4)
def test_token_kernels(trial, batch, length):
    trial.check(
        "y = com.microsoft.MurmurHash3 (ids);"
        "y1, y2 = com.microsoft.NGramHashMapping"
        "<max_ngram_size = 3, n_head_per_ngram = 2, pad_id = 0> (ids, multipliers, sizes);"
        "blocked = com.microsoft.NGramRepeatBlock <ngram_size = 3> (ids, scores);"
        "y3 = Sigmoid (blocked);"
        "y4, y5 = com.microsoft.BifurcationDetector (source, current, start, predicted)",
        {
            "ids": trial.integers(20, batch, length),
            "scores": trial.floats(batch, 20),
            "source": trial.integers(9, length),
            "current": trial.integers(9, batch),
            "predicted": trial.integers(9, length + 1),
        },
        multipliers=trial.integers(2**62, 3),
        sizes=np.int64([100003, 100019, 100043, 100049]),
        start=np.int64([0]),
    )


@sweeps(ELEMENTS // 4)
def test_word_embedding(trial, words, width, features):
    trial.check(
        "y = com.microsoft.WordConvEmbedding (words, filters, bias, table)",
        {"words": 1 + trial.integers(99, words, 12, dtype=np.int32)},
        {
            "filters": trial.floats(features, 1, 3, width, scale=0.2 * width**-0.5),
            "bias": trial.floats(features),
            "table": trial.floats(100, width),
        },
    )


@sweeps(1 << 16)
def test_attention_lstm(trial, batch, hidden, remembered, depth):
    hidden = min(hidden, 512 + hidden % 2)
    scale = (hidden + depth) ** -0.5
    trial.check(
        f"y, y1, y2 = com.microsoft.AttnLSTM <hidden_size = {hidden}>"
        '(x, w, r, "", "", "", "", "", qw, mw, v, memory)',
        {"x": trial.floats(3, batch, 8), "memory": trial.floats(batch, remembered, depth)},
        w=trial.floats(1, 4 * hidden, 8 + depth, scale=scale),
        r=trial.floats(1, 4 * hidden, hidden, scale=scale),
        qw=trial.floats(1, hidden, 33, scale=scale),
        mw=trial.floats(1, depth, 33, scale=scale),
        v=trial.floats(1, 33, scale=0.3),
    )


@sweeps(ELEMENTS // 4)
def test_hyper_connections(trial, tokens, hidden):
    trial.check(
        "y = com.microsoft.BranchwiseRMSNorm (x, scale);"
        "y1 = com.microsoft.HyperConnectionPreMix (x, y);"
        "y2 = com.microsoft.HyperConnectionPostMix (x, y1, gates, mix)",
        {
            "x": trial.floats(tokens, 4, hidden),
            "gates": trial.floats(tokens, 4),
            "mix": trial.floats(tokens, 4, 4),
        },
        {"scale": trial.floats(4, hidden)},
    )


@sweeps(ELEMENTS // 4)
def test_group_routing(trial, tokens, experts):
    """The bias decides alone, so that no rounding of the sigmoid can tip a choice."""
    experts = 8 * -(-experts // 8)
    trial.check(
        "y = com.microsoft.MoEGroupRouter <top_k = 4, n_group = 8, topk_group = 4, "
        "router_sentinel = -9.0> (logits, bias)",
        {"logits": trial.floats(tokens, experts)},
        {"bias": trial.floats(experts, scale=1e9)},
    )
