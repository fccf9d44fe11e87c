import numpy as np
import pytest
from cpu_testing import (
    assert_same,
    check_node,
    cpu_session,
    examples,
    normal,
    run_node,
    run_reference,
    text_model,
)
from hypothesis import given, strategies as st
from onnx import numpy_helper
from tensor_strategies import MOVABLE, axes, axis_lists, broadcastable, filled, ints, tensors

import epkit

HUGE = 2**63 - 1


@examples(120)
@given(tensors(min_rank=1), st.data())
def test_slice(x, data):
    chosen = data.draw(axis_lists(x.ndim, min_size=1))
    bounds = st.integers(-6, 6) | st.sampled_from([HUGE, -HUGE - 1])
    strides = st.sampled_from([1, 1, -1, 2, -2, 3, HUGE, -HUGE - 1])
    triples = [data.draw(st.tuples(bounds, bounds, strides)) for _ in chosen]
    index = [slice(None)] * x.ndim
    for axis, (start, end, step) in zip(chosen, triples, strict=True):
        # Unlike Python, ONNX clamps a start before the first element to that element.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    starts, ends, steps = (ints(*column) for column in zip(*triples, strict=True))
    assert_same(run_node("Slice", x, starts, ends, ints(*chosen), steps), [x[tuple(index)]])


@examples(60)
@given(tensors(min_rank=1), st.lists(st.integers(0, 3), min_size=1, max_size=4), st.data())
def test_concat_and_split(x, lengths, data):
    axis = data.draw(axes(x.ndim))
    shapes = [(*x.shape[:axis], length, *x.shape[axis:][1:]) for length in lengths]
    dtype = object if x.dtype.hasobject else x.dtype.type
    parts = [filled(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    whole = np.concatenate(parts, axis)
    assert_same(run_node("Concat", *parts, axis=axis), [whole])
    assert_same(run_node("Split", whole, ints(*lengths), axis=axis, outputs=len(parts)), parts)


@pytest.mark.parametrize("widths", [(1, 2, 1), (700, 0, 33)])
def test_concat_across_threads(widths):
    parts = [normal(90000 // sum(widths) * 3, width) for width in widths]
    assert_same(run_node("Concat", *parts, axis=1), [np.concatenate(parts, 1)], 0)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64])
@pytest.mark.parametrize("length", [17, 256, 5000])
def test_many_short_rows(dtype, length):
    x = filled((3, length, 3, 5), dtype)
    bounds = ints(-1, 0, 1), ints(-HUGE, 2, 4), ints(1, 2, 3), ints(-1, 1, 1)
    assert_same(run_node("Slice", x, *bounds), [x[:, ::-1, :2, 1:4]])
    assert_same(run_node("Expand", x[..., :1], ints(2)), [x[..., :1].repeat(2, -1)])


def test_split_into_uneven_parts():
    x = np.arange(5)
    assert_same(run_node("Split", x, num_outputs=4, outputs=4), [x[:2], x[2:4], x[4:], x[5:]])


@examples(40)
@given(tensors(), st.data())
def test_views(x, data):
    added = data.draw(axis_lists(x.ndim + 2, min_size=2))[:2]
    grown = np.expand_dims(x, added)
    assert_same(run_node("Unsqueeze", x, ints(*added)), [grown])
    assert_same(run_node("Squeeze", grown, ints(*added)), [x])
    assert_same(run_node("Squeeze", grown), [x.squeeze()])
    axis = data.draw(st.integers(-x.ndim, x.ndim))
    sizes = [int(np.prod(part)) for part in (x.shape[:axis], x.shape[axis:])]
    assert_same(run_node("Flatten", x, axis=axis), [x.reshape(sizes)])
    assert_same(run_node("Reshape", x, ints(*sizes), allowzero=1), [x.reshape(sizes)])
    start, end = data.draw(st.tuples(st.integers(-6, 6), st.integers(-6, 6)))
    assert_same(run_node("Shape", x, start=start, end=end), [ints(*x.shape[start:end])])


def test_outputs_that_are_views_do_not_share_memory():
    model = text_model("""g (float[4] x) => (float[2] a, float[2] b, float[4] c, float[4] d) {
        n = Neg(x)  a, b = Split<num_outputs = 2>(n)  c = Identity(n)  d = Identity(x) }""")
    x = normal(4)
    with cpu_session(model) as session:
        a, b, c, d = session.run(None, {"x": x})
        session.run(None, {"x": 2 * x})
    assert_same([a, b, c, d], [-x[:2], -x[2:], -x, x], 0)
    assert not np.shares_memory(a, c)
    assert not np.shares_memory(d, x)


@examples(50)
@given(broadcastable(2), st.sampled_from(MOVABLE), st.data())
def test_expand_and_tile(shapes, dtype, data):
    x = filled(shapes[0], dtype)
    expanded = np.broadcast_to(x, np.broadcast_shapes(*shapes))
    assert_same(run_node("Expand", x, ints(*shapes[1])), [expanded])
    repeats = [data.draw(st.sampled_from([2, 1, 3, 1, 0])) for _ in x.shape]
    assert_same(run_node("Tile", x, ints(*repeats)), [np.tile(x, repeats)])


@examples(150)
@given(
    tensors(min_rank=1, max_rank=3, min_size=1),
    st.sampled_from(["constant", "reflect", "edge", "wrap"]),
    st.data(),
)
def test_pad(x, mode, data):
    chosen = data.draw(axis_lists(x.ndim, min_size=1))
    widths, crop = [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    pads = []
    for axis in chosen:
        size = x.shape[axis]
        before = data.draw(st.integers(1 - size, 12))
        after = data.draw(st.integers(1 - size - min(before, 0), 12))
        pads.append((before, after))
        widths[axis] = max(before, 0), max(after, 0)
        crop[axis] = slice(max(-before, 0), size + min(after, 0))
    value = x.reshape(-1)[:1].reshape(())
    options = {"constant_values": value.item()} if mode == "constant" else {}
    expected = np.pad(x[tuple(crop)], widths, mode, **options)
    flat = np.array(pads).T.reshape(-1)
    assert_same(run_node("Pad", x, flat, value, ints(*chosen), mode=mode), [expected])


def test_padding_with_nothing_of_the_input_left():
    assert_same(run_node("Pad", normal(3), ints(-5, 4)), [np.zeros(2, np.float32)])
    assert_same(run_node("Pad", np.array([], object), ints(1, 1)), [np.array(["", ""], object)])


@examples(40)
@given(tensors(min_rank=2), st.integers(-6, 6) | st.sampled_from([HUGE, -HUGE - 1]), st.booleans())
def test_trilu(x, k, upper):
    keep = (np.triu if upper else np.tril)(np.ones(x.shape, bool), np.clip(k, -9, 9))
    zero = np.array("" if x.dtype.hasobject else 0, x.dtype)
    assert_same(run_node("Trilu", x, np.int64(k), upper=int(upper)), [np.where(keep, x, zero)])


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_blocks_move_between_space_and_depth(mode, dtype):
    x = filled((2, 18, 4, 5), dtype)
    options = {"blocksize": 3, "mode": mode, "opset": 28}
    check_node("DepthToSpace", x, oracle=run_reference, **options)
    assert_same(run_node("SpaceToDepth", *run_node("DepthToSpace", x, **options), **options), [x])


def test_old_opsets():
    x = normal(2, 1, 6)
    check_node("Slice", x, starts=[1], ends=[-1], axes=[2], opset=9)
    check_node("Split", x, split=[1, 5], axis=2, outputs=2, opset=7)
    check_node("Split", x, axis=2, outputs=3, opset=11)
    check_node("Pad", x, pads=[0, 1, 2, 1, 0, -1], value=1.5, opset=7)
    check_node("Squeeze", x, axes=[1], opset=7)
    check_node("Unsqueeze", x, axes=[0, -1], opset=11)


@examples(60)
@given(st.sampled_from([(2, 1), (8, 1), (256, 1), (3, 5), (5, 3), (255, 7)]), st.data())
def test_pack_and_unpack(grouping, data):
    x = data.draw(tensors([np.uint8], min_rank=1, max_rank=3))
    axis = data.draw(axes(x.ndim))
    x = (np.repeat(x, 3, axis).astype(int) * 29 % grouping[0]).astype(np.uint8)
    options = {"radix": grouping[0], "group_size": grouping[1], "axis": axis, "opset": 29}
    word = data.draw(st.sampled_from([2, 12]))
    check_node("Pack", x, output_type=word, oracle=run_reference, **options)
    (packed,) = run_node("Pack", x, output_type=word, **options)
    assert_same(run_node("Unpack", packed, np.int64(x.shape[axis]), **options), [x])


@examples(40)
@given(
    st.sampled_from([np.int16, np.int64, np.float32, np.float16]),
    st.tuples(st.integers(-9, 9), st.integers(-9, 9), st.integers(-4, 4).filter(bool)),
)
def test_range(dtype, numbers):
    assert_same(
        run_node("Range", *map(dtype, numbers), opset=27), [np.arange(*numbers, dtype=dtype)]
    )


def test_range_across_all_of_int64():
    (y,) = run_node("Range", *ints(-HUGE - 1, HUGE, HUGE))
    assert y.tolist() == [-HUGE - 1, -1, HUGE - 1]


def test_generators():
    value = numpy_helper.from_array(np.int8([7]))
    assert_same(run_node("ConstantOfShape", ints(2, 3), value=value), [np.full((2, 3), 7, np.int8)])
    assert_same(run_node("ConstantOfShape", ints()), [np.float32(0)])
    for k in (-HUGE - 1, -1, 2, 4):
        assert_same(run_node("EyeLike", normal(3, 4), k=k, dtype=11), [np.eye(3, 4, max(k, -9))])
    for axis in (0, 1, -1):
        check_node("OneHot", ints(0, -1, 3, 9).reshape(2, 2), np.int64(4), ints(5, 6), axis=axis)
    (before_negative_indices,) = run_node("OneHot", ints(-1), np.int64(2), ints(0, 1), opset=9)
    assert before_negative_indices.tolist() == [[0, 0]]


def test_huge_empty_tensors_take_no_time():
    x = np.empty((2**40, 0), np.float32)
    assert run_node("Concat", x, x, axis=1)[0].shape == x.shape
    assert run_node("Tile", x, ints(2, 2))[0].shape == (2**41, 0)
    assert run_node("Pad", x, ints(1, 0, 1, 0))[0].shape == (2**40 + 2, 0)
    assert run_node("Trilu", x)[0].shape == x.shape
    assert run_node("CumSum", x, np.int64(0))[0].shape == x.shape
    assert run_node("ReduceSum", x, ints(0))[0].shape == (1, 0)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "cause"),
    [
        ("Reshape", [normal(6), ints(4, -1)], {}, "cannot reshape"),
        ("Reshape", [normal(6), ints(-1, -1)], {}, "more than one -1"),
        ("Reshape", [normal(6), ints(6, 0)], {}, "keeps a size"),
        ("Reshape", [normal(6), ints(HUGE, HUGE)], {}, "overflows"),
        ("Squeeze", [normal(1, 2), ints(1)], {}, "cannot squeeze axis 1"),
        ("Unsqueeze", [normal(2), ints(0, -3)], {}, "listed twice"),
        ("Concat", [normal(2, 3), normal(2, 4)], {"axis": 0}, "cannot join"),
        ("Split", [normal(5), ints(2, 2)], {"outputs": 2}, "do not add up to 5"),
        ("Split", [normal(5), ints(6, -1)], {"outputs": 2}, "do not add up to 5"),
        ("Slice", [normal(5), ints(0), ints(1), ints(0), ints(0)], {}, "step of a slice is zero"),
        ("Slice", [normal(5), ints(0), ints(1), ints(1)], {}, "axis 1 is out of range"),
        ("Expand", [normal(1), ints(2**50)], {}, "allocate|memory"),
        ("Expand", [normal(1), ints(-2)], {}, "negative"),
        ("Tile", [normal(2), ints(-1)], {}, "negative"),
        ("Pad", [normal(2), ints(-2, -1)], {}, "remove more"),
        ("Pad", [normal(2), ints(HUGE, 1)], {}, "overflows"),
        ("Pad", [normal(0), ints(1, 1)], {"mode": "edge"}, "only a constant"),
        ("DepthToSpace", [normal(1, 3, 2, 2)], {"blocksize": 2}, "does not divide"),
        ("Range", list(ints(0, 5, 0)), {}, "step of a range is zero"),
        ("Range", list(np.float32([0, np.nan, 1])), {}, "has no length"),
        ("Pack", [np.uint8([4])], {"bits": 2, "opset": 29}, "code 4 is not below 4"),
        ("Unpack", [np.uint8([4]), np.int64(9)], {"bits": 2, "opset": 29}, "exactly 9 codes"),
    ],
)
def test_bad_input_is_named(op, inputs, attributes, cause):
    with pytest.raises(epkit.Error, match=cause):
        run_node(op, *inputs, **attributes)
