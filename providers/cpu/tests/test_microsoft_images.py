"""com.microsoft's operators on images, against onnxruntime."""

import numpy as np
import pytest
from cpu_testing import assert_same, normal
from microsoft_testing import assert_fails, check, run
from quantized_testing import codes

IMAGES = normal(2, 4, 6, 7)
BOXES = np.float32([[0, 0, 1, 1], [0.1, 0.2, 0.7, 0.9], [0.9, 1.2, -0.1, 0.3], [np.nan, 0, 1, 1]])
BOX_IMAGES = np.int32([1, 0, 1, 0])


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [(1, 1), (3, 5), (11, 1)])
def test_crop_and_resize(mode, size):
    inputs = IMAGES, BOXES, BOX_IMAGES, np.int32(size)
    check("CropAndResize", *inputs, mode=mode, extrapolation_value=-7.0)


def test_crop_and_resize_of_no_boxes():
    check("CropAndResize", IMAGES, BOXES[:0], BOX_IMAGES[:0], np.int32([2, 2]))


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(mode, padding_mode, align_corners):
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    check("GridSample", IMAGES, normal(2, 3, 5, 2), **options)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
        {"kernel_shape": [2, 3], "strides": [2, 2], "dilations": [2, 1], "ceil_mode": 1},
        {"kernel_shape": [2, 2], "auto_pad": "SAME_LOWER"},
    ],
)
def test_channels_last_max_pool(dtype, window):
    check("NhwcMaxPool", codes(2, 8, 9, 21, dtype=dtype), **window)


@pytest.mark.parametrize("constant", [(), (1, 2, 3)])
@pytest.mark.parametrize(
    ("pads", "options"),
    [
        ([1, 0, 2, 1], {}),
        ([1, 1, 1, 1], {"strides": [2, 3], "output_padding": [1, 2], "group": 2}),
        ([0, 2, 1, 0], {"dilations": [2, 1], "kernel_shape": [3, 3]}),
        ([1, 1, 1, 1], {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ],
)
def test_transposed_convolution(constant, pads, options):
    inputs = IMAGES, normal(4, 3, 3, 3), pads, normal(3 * options.get("group", 1))
    check("ConvTransposeWithDynamicPads", *inputs, **options, constant=constant)


@pytest.mark.parametrize("size", [(9,), (6, 7), (4, 5, 6)])
@pytest.mark.parametrize("padding", [0, 1])
def test_masked_pool(size, padding):
    mask = np.int32(codes(1, 1, *size) > 70)
    mask.flat[0] = 1  # onnxruntime never masks the first element of an image.
    rank = len(size)
    window = {"kernel_shape": [3] * rank, "strides": [2] * rank, "pads": [padding] * 2 * rank}
    check("MaxpoolWithMask", normal(2, 3, *size), mask, **window)


def test_each_image_of_a_masked_pool_has_its_own_mask():
    x, mask = np.float32([[[1, 2]], [[3, 4]]]), np.int32([[[1, 1]], [[1, 0]]])
    assert_same(run("MaxpoolWithMask", x, mask, kernel_shape=[2]), [np.float32([[[2]], [[3]]])])


CROP = np.int32([2, 2])
FILTERS = normal(4, 1, 2, 2)
MASK = np.ones((1, 1, 6, 7), np.int32)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "cause"),
    [
        ("CropAndResize", (IMAGES[0], BOXES, BOX_IMAGES, CROP), {}, "rank 4"),
        ("CropAndResize", (IMAGES, BOXES[:, :3], BOX_IMAGES, CROP), {}, "4 coordinates"),
        ("CropAndResize", (IMAGES, BOXES, BOX_IMAGES[1:], CROP), {}, "4 boxes"),
        ("CropAndResize", (IMAGES, BOXES, BOX_IMAGES + 1, CROP), {}, "batch index 2"),
        ("CropAndResize", (IMAGES, BOXES, BOX_IMAGES - 1, CROP), {}, "batch index -1"),
        ("CropAndResize", (IMAGES, BOXES, BOX_IMAGES, CROP - 2), {}, "crop_size"),
        ("CropAndResize", (IMAGES, BOXES, BOX_IMAGES, CROP), {"mode": "cubic"}, "cubic"),
        ("GridSample", (IMAGES[0], normal(4, 3, 1)), {}, "X must have the shape"),
        ("ConvTransposeWithDynamicPads", (IMAGES, FILTERS, [1, 1]), {}, "Pads must have"),
        ("ConvTransposeWithDynamicPads", (IMAGES, FILTERS, [1, -1, 0, 0]), {}, "negative"),
        ("ConvTransposeWithDynamicPads", (IMAGES, FILTERS, [9, 0, 9, 0]), {}, "pad"),
        ("MaxpoolWithMask", (IMAGES, MASK[..., 1:]), {"kernel_shape": [2, 2]}, "does not fit"),
        ("MaxpoolWithMask", (IMAGES, MASK.repeat(3, 1)), {"kernel_shape": [2, 2]}, "broadcast"),
        ("MaxpoolWithMask", (IMAGES, MASK), {}, "kernel"),
    ],
)
def test_bad_input(op_type, inputs, options, cause):
    assert_fails(cause, op_type, *inputs, **options)
