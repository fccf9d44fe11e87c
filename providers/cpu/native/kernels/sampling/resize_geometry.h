// Resize's geometry: how long each output axis is, and which inputs each of its elements reads.
#pragma once

#include <array>

#include "kernels/sampling/filters.h"
#include "runtime/kernel.h"

namespace epkit {

struct ResizeAxis {
  int64_t from = 1, to = 1;
  // The scale is a fraction, so that one given by sizes is exact.
  double numerator = 1, denominator = 1;
  double roi_start = 0, roi_end = 1;

  double scale() const { return numerator / denominator; }
  bool changes() const {
    return from != to || numerator != denominator || roi_start != 0 || roi_end != 1;
  }
};

using ResizeAxes = std::array<ResizeAxis, kMaxRank>;

// For each output element of an axis, `count` input positions and their weights.
template <class T>
struct Taps {
  int64_t count;
  Scratch<int64_t> positions;
  Scratch<T> weights;
};

class ResizeGeometry {
 public:
  explicit ResizeGeometry(const Setup& setup);

  Interpolation interpolation() const { return interpolation_; }
  bool crops() const { return mapping_ == Mapping::kCropAndResize; }

  // From the operator's inputs.
  ResizeAxes axes(const Call& call) const;

  // Whether an output element lies beyond the input, and so takes the extrapolation value.
  bool is_outside(const ResizeAxis& axis, int64_t index) const;
  int64_t nearest(const ResizeAxis& axis, int64_t index) const;
  template <class T>
  Taps<T> taps(Run& run, const ResizeAxis& axis) const;

 private:
  enum class Mapping {
    kHalfPixel,
    kHalfPixelSymmetric,
    kPytorchHalfPixel,
    kAlignCorners,
    kAsymmetric,
    kHalfPixelForNearest,
    kCropAndResize,
  };
  enum class Rounding { kHalfDown, kHalfUp, kFloor, kCeil, kCeilIfShrinking };
  enum class Aspect { kStretch, kNotLarger, kNotSmaller };

  Shape chosen_axes(int rank) const;
  void apply_scales(const Tensor& scales, const Shape& chosen, ResizeAxes& axes) const;
  void apply_sizes(const Tensor& sizes, const Shape& chosen, ResizeAxes& axes) const;
  double source(const ResizeAxis& axis, int64_t index) const;
  float source_in_float(const ResizeAxis& axis, int64_t index) const;

  Interpolation interpolation_;
  Mapping mapping_;
  Rounding rounding_;
  Aspect aspect_;
  Shape axes_;
  double cubic_slope_;
  bool antialias_, exclude_outside_;
};

}  // namespace epkit
