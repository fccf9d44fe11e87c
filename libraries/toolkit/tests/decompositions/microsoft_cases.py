"""Nodes of com.microsoft's operators."""

import itertools

import ml_dtypes
import numpy as np
from cpu_testing import normal

from libraries.toolkit.tests.decompositions.support import case, ints

HEADS, KEY_HEADS, SIZE = 4, 2, 16


def microsoft(op, *inputs, **options):
    return case(f"com.microsoft.{op}", *inputs, **options)


def random_bytes(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8)


def group_query(
    tokens, lengths, capacity, *, packed=False, pairs=0, more=(), dtype=np.float32, **options
):
    """`lengths` include the new tokens. The rows of the cache that are not in use hold NaN."""
    batch, longest = len(lengths), max(lengths)
    parts = [
        normal(batch, tokens, heads * SIZE, seed=i)
        for i, heads in enumerate((HEADS, KEY_HEADS, KEY_HEADS))
    ]
    parts = [np.concatenate(parts, 2), None, None] if packed else parts
    pasts = [None, None]
    if capacity is not None:
        pasts = [normal(batch, KEY_HEADS, capacity, SIZE, seed=seed) for seed in (3, 4)]
        for past, (index, length) in itertools.product(pasts, enumerate(lengths)):
            past[index, :, max(length - tokens, 0) :] = np.nan
    tables = [function(normal(12, pairs)) if pairs else None for function in (np.cos, np.sin)]
    inputs = [*parts, *pasts, np.int32(lengths) - 1, np.int32(longest), *tables, *more]
    inputs = [x.astype(dtype) if x is not None and x.dtype == np.float32 else x for x in inputs]
    heads = {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "do_rotary": int(pairs > 0)}
    return microsoft(
        "GroupQueryAttention", *inputs, outputs=3, **{"constant": (7, 8), **heads, **options}
    )


def _group_query():
    prompts = (5, [5, 5], 0), (5, [5, 3], 9), (5, [5], None)
    steps = (1, [6, 6], 5), (1, [6, 2], 9), (3, [7], 4), (3, [7], 9)
    for shape in (*prompts, *steps):
        # onnxruntime leaves the results of a prompt's padding to chance.
        oracle = "cpu" if shape == prompts[1] else "onnxruntime"
        yield group_query(*shape, packed=True, pairs=8, oracle=oracle)
        yield group_query(*shape, local_window_size=2, scale=0.3, oracle=oracle)
    step = 3, [7], 9
    yield group_query(*step, pairs=4, rotary_interleaved=1, oracle="cpu")
    yield group_query(*step, softcap=1.5, more=(None, normal(1, HEADS, 3, 7)))
    yield group_query(*step, pairs=8, more=(ints(4, 0, 11)[None],))
    yield group_query(3, [3, 3], 9, pairs=8, more=(ints(4)[None],), oracle="cpu")
    yield group_query(
        *step, more=(None, np.float32([[[[-np.inf] * 7, *normal(2, 7)]]])), oracle="cpu"
    )
    yield group_query(*step, smooth_softmax=1)
    yield group_query(*step, more=(None, None, normal(HEADS)))
    yield group_query(*step, causal=0, oracle="cpu")
    yield group_query(
        *step, pairs=8, more=(*[None] * 5, normal(SIZE), normal(SIZE, seed=1)), oracle="cpu"
    )
    yield group_query(*step, pairs=8, dtype=np.float16, oracle="cpu", tolerance=2e-3)
    sharing = group_query(1, [6], 9, pairs=8, oracle="cpu")
    query, _, _, *pasts = (np.nan_to_num(x) for x in sharing.inputs[:5])
    nothing = np.zeros((1, 0, KEY_HEADS * SIZE), np.float32)
    yield sharing._replace(inputs=(query, nothing, nothing, *pasts, *sharing.inputs[5:]))


def _multi_head():
    q, k, v = normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 12)
    past = normal(2, 2, 4, 4), normal(2, 2, 4, 4, seed=1)
    op, heads = "MultiHeadAttention", {"num_heads": 2}
    yield microsoft(op, q, k, v, normal(28), scale=0.7, **heads)
    yield microsoft(op, q, *past, normal(24), **heads)
    yield microsoft(
        op, q, k, v, None, np.int32([[1, 1, 0, 1, 0], [1] * 5]), normal(1, 2, 3, 5), **heads
    )
    yield microsoft(op, q, k, v, None, np.int32([2, 5]), mask_filter_value=-3.0, **heads)
    for new in (q, q[:, :1]):
        yield microsoft(
            op, new, new * 2, -new, None, None, None, *past, unidirectional=1, outputs=3, **heads
        )
    yield microsoft(op, normal(2, 3, 2, 3, 4), oracle="cpu", **heads)
    yield microsoft(op, q, normal(2, 5, 2, 2, 4), oracle="cpu", **heads)
    weights, bias = normal(8, 24) / 2, normal(24)
    yield microsoft(
        "Attention", q, weights, bias, None, np.stack(past), unidirectional=1, outputs=2, **heads
    )
    yield microsoft(
        "Attention", q, weights, bias, np.int32([3, 2, 1, 0]), None, normal(2, 2, 3, 3), **heads
    )
    yield microsoft("Attention", q, weights, bias, qkv_hidden_sizes=[6, 6, 12], **heads)


def _rotary():
    x, angles = normal(2, 3, 32), normal(9, 4)
    tables, ids = (np.cos(angles), np.sin(angles)), ints(0, 8, 2, 5, 5, 1).reshape(2, 3)
    for interleaved, positions in itertools.product((0, 1), (ids, ints(4))):
        options = {"interleaved": interleaved, "constant": (2, 3)}
        yield microsoft("RotaryEmbedding", x, positions, *tables, needs_sizes=True, **options)
        yield microsoft("RotaryEmbedding", normal(2, 4, 3, 8), positions, *tables, **options)
        yield microsoft(
            "RotaryEmbedding", x, positions, *tables, num_heads=2, rotary_embedding_dim=8, **options
        )


def _fused():
    x, skip, vectors = (
        normal(2, 3, 8) * 3,
        normal(3, 8),
        [normal(8, seed=seed) for seed in range(3)],
    )
    yield microsoft("Gelu", x)
    yield microsoft("BiasGelu", x, vectors[0])
    yield microsoft("FastGelu", x, vectors[0])
    yield microsoft("FastGelu", x)
    yield microsoft("QuickGelu", x, alpha=0.8)
    yield microsoft("SkipLayerNormalization", x, skip, *vectors, epsilon=0.1)
    yield microsoft("SkipLayerNormalization", x, skip, vectors[0], outputs=4, oracle="cpu")
    yield microsoft("SkipSimplifiedLayerNormalization", x, skip, *vectors[:2], epsilon=0.1)
    halves = (each.astype(np.float16) for each in (x * 500, skip, vectors[0]))
    yield microsoft("SkipSimplifiedLayerNormalization", *halves, tolerance=1e-3, oracle="cpu")
    ids, mask = np.int32([[1, 4, 0], [2, 2, 3]]), np.int32([[1, 1, 0], [1, 0, 0]])
    words, places, segments = normal(5, 8), normal(6, 8), normal(2, 8)
    op = "EmbedLayerNormalization"
    yield microsoft(op, ids, mask, words, places, segments, *vectors[:2], mask, outputs=3)
    yield microsoft(op, ids, None, words, places, None, *vectors[:2], None, ids[:1], outputs=2)
    a, b = normal(2, 3, 4), normal(5, 2, 4)
    yield microsoft("FusedMatMul", a, b.transpose(1, 0, 2).copy(), transB=1, alpha=0.5)
    yield microsoft(
        "FusedMatMul", normal(4, 2, 3), b, transA=1, transB=1, transBatchA=1, transBatchB=1
    )
    yield microsoft("TransposeMatMul", a, normal(3, 5), transA=1, oracle="cpu")
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.3}
    yield microsoft("FusedGemm", a[0], b[0], normal(2), transB=1, beta=2.0, **leaky)
    convolved = normal(1, 2, 4, 5), normal(3, 2, 3, 3), normal(3), normal(1, 3, 4, 5)
    for name, parameters in (("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.1, 0.4])):
        options = {"activation": name, "activation_params": parameters, "constant": [1]}
        yield microsoft("FusedConv", *convolved, pads=[1] * 4, **options)
    codes = random_bytes(2, 3, 4)
    yield microsoft("DequantizeLinear", codes, normal(3), random_bytes(3), axis=1)
    yield microsoft("QuantizeLinear", a * 50, np.float32(0.5), np.int8(3))


def _low_bit():
    columns, block = 5, 16
    for bits, depth, constant in itertools.product((2, 4, 8), (48, 40), ((), (1, 2, 3))):
        a, packed = normal(2, 3, depth), random_bytes(columns, 3, block * bits // 8)
        scales, zeros = normal(columns * 3) / 2**bits, random_bytes(columns, -(-3 * bits // 8))
        options = {
            "K": depth,
            "N": columns,
            "bits": bits,
            "block_size": block,
            "constant": constant,
        }
        yield microsoft("MatMulNBits", a, packed, scales, None, None, normal(columns), **options)
        yield microsoft("MatMulNBits", a, packed, scales, zeros, **options)
        if bits == 4:
            groups = np.int32(np.arange(depth) * 7 % 3)
            yield microsoft("MatMulNBits", a, packed, scales, normal(columns, 3) + 8, **options)
            yield microsoft(
                "MatMulNBits", a, packed, scales, zeros, groups, oracle="cpu", **options
            )

    op, rows, scales = "GatherBlockQuantized", ints(5, -1, 0, 2).reshape(2, 2), normal(6, 3)
    for bits in (4, 8):
        data, zeros = random_bytes(6, 48 * bits // 8), random_bytes(6, -(-3 * bits // 8))
        yield microsoft(op, data, rows, scales, bits=bits, block_size=16, constant=(0, 2))
        yield microsoft(op, data, rows, scales, zeros, bits=bits, block_size=16)
    for dtype, axis in itertools.product((ml_dtypes.int4, ml_dtypes.uint4), (0, 1)):
        data, zeros = random_bytes(6, 40).astype(dtype), random_bytes(6, 3).astype(dtype)
        yield microsoft(
            op, data, rows, scales, zeros, block_size=16, gather_axis=axis, constant=(0, 2, 3)
        )


CASES = [*_group_query(), *_multi_head(), *_rotary(), *_fused(), *_low_bit()]
