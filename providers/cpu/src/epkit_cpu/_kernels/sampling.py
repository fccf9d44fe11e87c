"""Kernels that sample images: resizing, grids, regions, patches, and choosing among boxes."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from epkit.sdk import Value
from epkit_cpu._kernel import Kernel, Unary
from epkit_cpu._kernels.convolution import Windowed


class Resize(Unary):
    roi: Value | None = None
    scales: Value | None = None
    sizes: Value | None = None
    _: KW_ONLY
    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    keep_aspect_ratio_policy: str = "stretch"
    axes: Sequence[int] = ()
    antialias: bool = False
    cubic_coeff_a: float = -0.75
    exclude_outside: bool = False
    extrapolation_value: float = 0.0

    ignores = ("scales",)


class GridSample(Unary):
    grid: Value
    _: KW_ONLY
    mode: str = "linear"
    padding_mode: str = "zeros"
    align_corners: bool = False


class AffineGrid(Kernel):
    theta: Value
    size: Value
    _: KW_ONLY
    align_corners: bool = False


class RoiAlign(Unary):
    regions: Value
    batch_indices: Value
    _: KW_ONLY
    mode: str = "avg"
    coordinate_transformation_mode: str = "half_pixel"
    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0
    spatial_scale: float = 1.0


class MaxRoiPool(Unary):
    regions: Value
    _: KW_ONLY
    pooled_shape: Sequence[int]
    spatial_scale: float = 1.0


class CropAndResize(Unary):
    boxes: Value
    batch_indices: Value
    crop_size: Value
    _: KW_ONLY
    mode: str = "bilinear"
    extrapolation_value: float = 0.0


class Col2Im(Unary, Windowed):
    image_shape: Value
    block_shape: Value


class DeformConv(Unary, Windowed):
    weights: Value
    offsets: Value
    bias: Value | None = None
    mask: Value | None = None
    _: KW_ONLY
    group: int = 1
    offset_group: int = 1


class NonMaxSuppression(Kernel):
    boxes: Value
    scores: Value
    max_boxes_per_class: Value | None = None
    iou_threshold: Value | None = None
    score_threshold: Value | None = None
    _: KW_ONLY
    center_point_box: int = 0
