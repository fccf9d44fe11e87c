#include "kernels/sampling/resize_geometry.h"

namespace epkit {
namespace {

// From this length on, float is too coarse to tell which element is nearest.
constexpr int64_t kLongAxis = 1 << 16;
// A position this close to the middle between two elements counts as a tie.
constexpr double kTie = 1e-6;

// Exporters pass an empty tensor for an input that they mean to leave out.
const Tensor* given(const Call& call, int index) {
  const Tensor* tensor = call.optional_input(index);
  return tensor && !tensor->empty() ? tensor : nullptr;
}

double real_at(const Tensor& tensor, int64_t index) {
  return tensor.window(index, {}).to_real();
}

int64_t to_size(double size) {
  require(size < 0x1p58, "the resized length ", size, " overflows");
  return static_cast<int64_t>(size);
}

// 10 * 0.7f is just below 7 but is meant to be 7. So the product is rounded to float first, for
// sizes that a float holds exactly.
int64_t scaled_size(int64_t size, double scale) {
  const double product = size * scale;
  return to_size(product < 0x1p24 ? static_cast<float>(product) : product);
}

// Also brings NaN into the range.
double clamped(double value, double low, double high) {
  return value > low ? std::min(value, high) : low;
}

}  // namespace

ResizeGeometry::ResizeGeometry(const Setup& setup)
    : interpolation_(setup.choice<Interpolation>("mode", {"nearest", "linear", "cubic"})),
      mapping_(setup.choice<Mapping>(
          "coordinate_transformation_mode",
          {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
           "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"})),
      rounding_(setup.choice<Rounding>(
          "nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"})),
      aspect_(setup.choice<Aspect>("keep_aspect_ratio_policy",
                                   {"stretch", "not_larger", "not_smaller"})),
      axes_(setup.shape("axes")),
      cubic_slope_(setup.real("cubic_coeff_a")),
      antialias_(setup.flag("antialias")),
      exclude_outside_(setup.flag("exclude_outside")) {}

Shape ResizeGeometry::chosen_axes(int rank) const {
  Shape chosen;
  for (int64_t named : axes_) {
    const int axis = normalize_axis(named, rank);
    require(std::ranges::count(chosen, axis) == 0, "the axes ", axes_, " repeat");
    chosen.push_back(axis);
  }
  for (int axis = 0; axis < rank && axes_.rank() == 0; ++axis) {
    chosen.push_back(axis);
  }
  return chosen;
}

void ResizeGeometry::apply_scales(const Tensor& scales, const Shape& chosen,
                                  ResizeAxes& axes) const {
  require(scales.count() == chosen.rank(), "expected ", chosen.rank(), " scales, got ",
          scales.count());
  for (int i = 0; i < chosen.rank(); ++i) {
    ResizeAxis& axis = axes[chosen[i]];
    const float scale = scales.data<float>()[i];
    require(scale > 0, "a scale must be positive, got ", scale);
    axis.numerator = scale;
    axis.to = scale == 1 ? axis.from : scaled_size(axis.from, scale);
  }
}

void ResizeGeometry::apply_sizes(const Tensor& sizes, const Shape& chosen, ResizeAxes& axes) const {
  const Shape wanted = sizes.to_shape();
  require(wanted.rank() == chosen.rank(), "expected ", chosen.rank(), " sizes, got ", wanted);
  ResizeAxis leader;
  bool has_leader = false;
  for (int i = 0; i < chosen.rank(); ++i) {
    ResizeAxis& axis = axes[chosen[i]];
    require(wanted[i] >= 0, "the sizes ", wanted, " are negative");
    axis.to = wanted[i];
    if (axis.from == 0) {
      continue;
    }
    axis.numerator = static_cast<double>(axis.to);
    axis.denominator = static_cast<double>(axis.from);
    if (!has_leader || (axis.scale() < leader.scale()) == (aspect_ == Aspect::kNotLarger)) {
      leader = axis;
      has_leader = true;
    }
  }
  for (int i = 0; i < chosen.rank() && aspect_ != Aspect::kStretch; ++i) {
    ResizeAxis& axis = axes[chosen[i]];
    axis.numerator = leader.numerator;
    axis.denominator = leader.denominator;
    axis.to = to_size(axis.from * axis.numerator / axis.denominator + 0.5);
  }
}

ResizeAxes ResizeGeometry::axes(const Call& call) const {
  const Shape& shape = call.input(0).shape();
  ResizeAxes axes;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    axes[axis].from = axes[axis].to = shape[axis];
  }
  const Shape chosen = chosen_axes(shape.rank());
  const Tensor* scales = given(call, 2);
  const Tensor* sizes = given(call, 3);
  require(!scales != !sizes || shape.rank() == 0, "exactly one of scales and sizes must be given");
  if (scales) {
    apply_scales(*scales, chosen, axes);
  } else if (sizes) {
    apply_sizes(*sizes, chosen, axes);
  }
  if (const Tensor* roi = crops() ? given(call, 1) : nullptr) {
    require(roi->count() == 2 * chosen.rank(), "the roi needs ", 2 * chosen.rank(),
            " numbers, got ", roi->count());
    for (int i = 0; i < chosen.rank(); ++i) {
      axes[chosen[i]].roi_start = real_at(*roi, i);
      axes[chosen[i]].roi_end = real_at(*roi, chosen.rank() + i);
    }
  }
  return axes;
}

double ResizeGeometry::source(const ResizeAxis& axis, int64_t index) const {
  const auto unscaled = [&](double x) { return x * axis.denominator / axis.numerator; };
  const double x = static_cast<double>(index);
  const double last = static_cast<double>(axis.from - 1);
  switch (mapping_) {
    case Mapping::kHalfPixel:
      break;
    case Mapping::kHalfPixelSymmetric:
      return unscaled(x + 0.5 - axis.to / 2.0) + last / 2;
    case Mapping::kPytorchHalfPixel:
      return axis.to == 1 ? 0 : unscaled(x + 0.5) - 0.5;
    case Mapping::kAlignCorners:
      return axis.to == 1 ? 0 : x * last / (axis.to - 1);
    case Mapping::kAsymmetric:
      return unscaled(x);
    case Mapping::kHalfPixelForNearest:
      return unscaled(x + 0.5);
    case Mapping::kCropAndResize: {
      const double extent = (axis.roi_end - axis.roi_start) * last;
      return axis.roi_start * last + (axis.to == 1 ? extent / 2 : x * extent / (axis.to - 1));
    }
  }
  return unscaled(x + 0.5) - 0.5;
}

// A scale such as 0.6f is not quite 0.6, yet 3 / 0.6f is meant to be 5. Rounding at each step, as
// onnxruntime does, picks the neighbours that models were checked with.
float ResizeGeometry::source_in_float(const ResizeAxis& axis, int64_t index) const {
  const float x = static_cast<float>(index), scale = static_cast<float>(axis.scale());
  if (mapping_ == Mapping::kAsymmetric) {
    return x / scale;
  }
  if (mapping_ == Mapping::kHalfPixelForNearest) {
    return (x + 0.5f) / scale;
  }
  if (mapping_ == Mapping::kHalfPixel || (mapping_ == Mapping::kPytorchHalfPixel && axis.to > 1)) {
    return (x + 0.5f) / scale - 0.5f;
  }
  if (mapping_ == Mapping::kHalfPixelSymmetric) {
    const float offset = axis.from / 2.0f * (1 - axis.to / (scale * axis.from));
    return static_cast<float>(offset + (x + 0.5) / scale - 0.5);
  }
  return static_cast<float>(source(axis, index));
}

bool ResizeGeometry::is_outside(const ResizeAxis& axis, int64_t index) const {
  const double x = source(axis, index);
  return x < 0 || x > axis.from - 1;
}

int64_t ResizeGeometry::nearest(const ResizeAxis& axis, int64_t index) const {
  const bool is_short = std::max(axis.from, axis.to) < kLongAxis;
  const double x =
      clamped(is_short ? source_in_float(axis, index) : source(axis, index), 0, axis.from - 1);
  const int64_t below = static_cast<int64_t>(x);
  const double rest = x - below;
  const bool ceils = rounding_ == Rounding::kCeil ||
                     (rounding_ == Rounding::kCeilIfShrinking && axis.numerator < axis.denominator);
  const bool upwards = rounding_ == Rounding::kHalfDown ? rest > 0.5 + kTie
                       : rounding_ == Rounding::kHalfUp ? rest >= 0.5 - kTie
                                                        : ceils && rest > 0;
  return std::min(below + upwards, axis.from - 1);
}

template <class T>
Taps<T> ResizeGeometry::taps(Run& run, const ResizeAxis& axis) const {
  const bool cubic = interpolation_ == Interpolation::kCubic;
  // Antialiasing widens the filter until it covers every input.
  const double sharpness = antialias_ ? std::min(axis.scale(), 1.0) : 1;
  const int64_t reach = to_size(std::ceil((cubic ? 2 : 1) / sharpness));
  const int64_t count = 2 * reach;
  const int64_t total = checked_mul(count, axis.to);
  Taps<T> taps{count, run.scratch<int64_t>(total), run.scratch<T>(total)};
  run.parallel_ranges(axis.to, 16.0 * count, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      int64_t* positions = &taps.positions[index * count];
      T* weights = &taps.weights[index * count];
      const double x = clamped(source(axis, index), -1, axis.from);
      const int64_t below = static_cast<int64_t>(x + 1) - 1;
      double sum = 0;
      for (int64_t tap = 0; tap < count; ++tap) {
        const int64_t position = below - reach + 1 + tap;
        const double distance = (position - x) * sharpness;
        double weight = cubic ? cubic_weight(distance, cubic_slope_) : linear_weight(distance);
        if (exclude_outside_ && (position < 0 || position >= axis.from)) {
          weight = 0;
        }
        // A tap with zero weight must not read a neighbour, which may be NaN.
        positions[tap] = std::clamp<int64_t>(weight == 0 ? below : position, 0, axis.from - 1);
        weights[tap] = static_cast<T>(weight);
        sum += weight;
      }
      for (int64_t tap = 0; tap < count && (antialias_ || exclude_outside_) && sum != 0; ++tap) {
        weights[tap] = static_cast<T>(weights[tap] / sum);
      }
    }
  });
  return taps;
}

template Taps<float> ResizeGeometry::taps(Run&, const ResizeAxis&) const;
template Taps<double> ResizeGeometry::taps(Run&, const ResizeAxis&) const;

}  // namespace epkit
