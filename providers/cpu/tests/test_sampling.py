"""Resize, GridSample, region pooling, patches and NonMaxSuppression."""

import numpy as np
import pytest
from cpu_testing import assert_same, check_node, examples, normal, run_node, run_reference
from hypothesis import given, strategies as st

import epkit
from epkit.sdk import Node
from epkit.sdk.toolkit import resized_axes

MAPPINGS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
flags = st.integers(0, 1)


def sizes(count, most=6, least=1):
    return st.lists(st.integers(least, most), min_size=count, max_size=count)


def floats(*values):
    return np.array(values, np.float32)


@examples(80)
@given(st.data())
def test_resize_agrees_with_the_reference(data):
    rank = data.draw(st.integers(1, 4))
    x = normal(*data.draw(sizes(rank, least=2)), dtype=data.draw(st.sampled_from(["f", "d"])))
    axes = data.draw(st.permutations(range(rank)))[: data.draw(st.integers(1, rank))]
    mode = data.draw(st.sampled_from(["nearest", "linear", "cubic"]))
    attributes = {
        "mode": mode,
        "axes": axes,
        "coordinate_transformation_mode": data.draw(st.sampled_from(MAPPINGS)),
    }
    if mode == "nearest":
        attributes["nearest_mode"] = data.draw(st.sampled_from(ROUNDINGS))
    else:
        attributes |= {"antialias": data.draw(flags), "exclude_outside": data.draw(flags)}
    # The reference rounds inexact scales, and then breaks ties between neighbours by chance.
    if mode == "nearest" or data.draw(st.booleans()):
        scales = floats(*(data.draw(st.sampled_from([0.5, 1, 2, 4])) for _ in axes))
        if mode == "nearest" and attributes["coordinate_transformation_mode"] == MAPPINGS[1]:
            scales = np.maximum(scales, 1)
        check_node("Resize", x, None, scales, oracle=run_reference, **attributes)
    else:
        policy = data.draw(st.sampled_from(["stretch", "not_smaller"]))
        target = np.array(data.draw(sizes(len(axes), most=9)))
        attributes["keep_aspect_ratio_policy"] = policy
        check_node("Resize", x, None, None, target, oracle=run_reference, **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_old_resizing_is_asymmetric(op, opset, mode):
    scales = floats(1, 1, 2.5, 3 if op == "Upsample" else 0.6)
    check_node(op, normal(1, 2, 4, 7), scales, mode=mode, opset=opset)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("mapping", MAPPINGS)
def test_nearest_picks_as_onnxruntime_and_the_toolkit_do(mapping, rounding):
    """By ratios that float32 cannot hold, between whose neighbours rounding decides."""
    old, new = (13, 22, 14, 3), (25, 13, 19, 11)
    x = np.arange(np.prod(old), dtype=np.float32).reshape(old)
    scales = np.float32(new) / np.float32(old)
    modes = {"coordinate_transformation_mode": mapping, "nearest_mode": rounding}
    check_node("Resize", x, None, scales, constant=[2], **modes)
    axes = resized_axes(Node("", "Resize", "", 19, (), (), modes), old, scales=scales)
    picked = x[np.ix_(*(axis.nearest() for axis in axes))]
    assert_same(run_node("Resize", x, None, scales, **modes), [picked])


def test_upsample_takes_scales_as_an_attribute():
    check_node("Upsample", normal(1, 2, 3, 3), scales=[1.0, 1.0, 2.0, 3.0], opset=7)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_large_resize_gives_the_same_in_either_layout(mode):
    x = normal(2, 24, 40, 33)
    check_node("Resize", x, None, floats(1, 1, 2, 4), mode=mode)
    [first] = run_node("Resize", x, None, floats(1, 1, 2, 4), mode=mode)
    [last] = run_node("Resize", x.transpose(0, 2, 3, 1).copy(), None, floats(1, 2, 4, 1), mode=mode)
    assert_same(last.transpose(0, 3, 1, 2), first)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_cropping_extrapolates(mode):
    roi = floats(0, 0, -0.33, 0.21, 1, 1, 0.77, 1.37)
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": mode}
    target = np.array([1, 2, 6, 7])
    x = normal(1, 2, 5, 4)
    check_node(
        "Resize", x, roi, None, target, extrapolation_value=9.0, oracle=run_reference, **attributes
    )


def test_integers_are_rounded_and_saturated():
    x = np.array([[0, 255, 255, 0, 10]], np.uint8)
    check_node("Resize", x, None, floats(1, 4), mode="cubic", oracle=run_reference)


def test_nearest_moves_strings():
    [y] = run_node("Resize", np.array(["a", "é"], object), None, floats(2))
    assert y.tolist() == ["a", "a", "é", "é"]


@examples(60)
@given(st.data())
def test_grid_sample_agrees_with_onnxruntime(data):
    mode = data.draw(st.sampled_from(["nearest", "linear", "cubic"]))
    rank = 2 if mode == "cubic" else data.draw(st.integers(2, 3))
    check_node(
        "GridSample",
        normal(2, 3, *data.draw(sizes(rank, least=2))),
        normal(2, *data.draw(sizes(rank, most=20 if rank == 2 else 4)), rank),
        mode=mode,
        padding_mode=data.draw(st.sampled_from(["zeros", "border", "reflection"])),
        align_corners=data.draw(flags),
        opset=20,
        tolerance=1e-4,
    )


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_wild_grids_stay_in_bounds(mode, padding):
    grid = floats(np.nan, 0, np.inf, -np.inf, 1e30, -1e30).reshape(1, 1, 3, 2)
    [y] = run_node("GridSample", np.ones((1, 1, 1, 3), "f"), grid, mode=mode, padding_mode=padding)
    assert_same(y, np.full((1, 1, 1, 3), padding != "zeros", "f"))


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [(2, 3, 4, 5), (2, 1, 2, 3, 4)])
def test_affine_grid(size, align_corners):
    theta = normal(2, len(size) - 2, len(size) - 1)
    check_node("AffineGrid", theta, np.array(size), align_corners=align_corners, opset=20)


def boxes(count, extent):
    corners = np.random.default_rng(count).uniform(-2, extent + 2, (count, 2, 2))
    return np.sort(corners, axis=1).reshape(count, 4).astype(np.float32)


@examples(30)
@given(st.sampled_from(["avg", "max"]), st.sampled_from([10, 16]), st.integers(0, 3), sizes(2, 4))
def test_roi_align_agrees_with_onnxruntime(mode, opset, ratio, size):
    check_node(
        "RoiAlign",
        normal(2, 3 + 22 * ratio, 9, 11),
        boxes(6, 20),
        np.array([0, 1, 1, 0, 1, 0]),
        mode=mode,
        sampling_ratio=ratio,
        output_height=size[0],
        output_width=size[1],
        spatial_scale=0.5,
        opset=opset,
        **({"coordinate_transformation_mode": "half_pixel"} if opset == 16 else {}),
    )


def test_max_roi_pool():
    rois = np.hstack([floats(0, 1, 1, 0, 1)[:, None], boxes(5, 20)])
    check_node(
        "MaxRoiPool", normal(2, 3, 9, 11), rois, pooled_shape=[2, 3], spatial_scale=0.5, opset=21
    )


def draw_window(data, rank):
    kernel, strides, dilations = (data.draw(sizes(rank, 2)) for _ in range(3))
    image, pads = data.draw(sizes(rank, 6, least=3)), data.draw(sizes(2 * rank, 2, least=0))
    padded = np.add(image, np.add(pads[:rank], pads[rank:]))
    count = (padded - np.multiply(dilations, np.subtract(kernel, 1)) - 1) // strides + 1
    return image, kernel, count, {"strides": strides, "dilations": dilations, "pads": pads}


@examples(30)
@given(st.data())
def test_col2im_agrees_with_the_reference(data):
    image, kernel, count, attributes = draw_window(data, data.draw(st.integers(1, 3)))
    x = normal(1, 2 * np.prod(kernel), np.prod(count))
    check_node("Col2Im", x, np.array(image), np.array(kernel), oracle=run_reference, **attributes)


@examples(20)
@given(st.data(), st.integers(1, 2), st.integers(1, 2), st.booleans())
def test_deform_conv_agrees_with_onnxruntime(data, group, offset_group, full):
    image, kernel, count, attributes = draw_window(data, 2)
    points = offset_group * np.prod(kernel)
    check_node(
        "DeformConv",
        normal(2, 4, *image),
        normal(6, 4 // group, *kernel),
        normal(2, 2 * points, *count),
        normal(6) if full else None,
        normal(2, points, *count) if full else None,
        group=group,
        offset_group=offset_group,
        **attributes,
    )


@examples(30)
@given(st.integers(1, 60), flags, st.integers(0, 70), st.floats(0, 1, width=32), st.booleans())
def test_suppression_agrees_with_onnxruntime(count, centred, limit, overlap, floor):
    check_node(
        "NonMaxSuppression",
        np.abs(normal(2, count, 4)),
        normal(2, 3, count).round(1),
        np.array([limit]),
        floats(overlap),
        floats(0.2) if floor else None,
        center_point_box=centred,
    )


IMAGE = normal(1, 2, 4, 4)


@pytest.mark.parametrize(
    ("op", "inputs", "cause"),
    [
        ("Resize", (IMAGE, None, floats(1, 1, 0, 1)), "must be positive"),
        ("Resize", (IMAGE, None, floats(1, 1, np.nan, 1)), "must be positive"),
        ("Resize", (IMAGE, None, floats(1, 1, 1e30, 1)), "overflows"),
        ("Resize", (IMAGE, None, floats(2, 2)), "expected 4 scales"),
        ("Resize", (IMAGE, None, None, np.array([1, 2, -4, 4])), "negative"),
        ("Resize", (IMAGE[:, :0], None, None, np.array([1, 2, 4, 4])), "empty"),
        ("GridSample", (IMAGE, normal(2, 3, 3, 2)), "does not fit"),
        ("RoiAlign", (IMAGE, boxes(1, 4), np.array([1])), "batch index"),
        ("RoiAlign", (IMAGE, floats(0, 0, 1e20, 1)[None], np.array([0])), "samples"),
        ("Col2Im", (normal(1, 4, 5), np.array([3, 3]), np.array([2, 2])), "does not hold"),
        ("DeformConv", (IMAGE, normal(1, 2, 2, 2), normal(1, 8, 3, 2)), "offsets"),
        ("NonMaxSuppression", (normal(1, 3, 4), normal(1, 1, 4)), "do not fit"),
    ],
)
def test_bad_input_names_its_cause(op, inputs, cause):
    with pytest.raises(epkit.Error, match=cause):
        run_node(op, *inputs)


def test_image_decoder_is_refused_with_the_remedy():
    with pytest.raises(epkit.Error, match="decode images before"):
        run_node("ImageDecoder", np.zeros(8, np.uint8))
