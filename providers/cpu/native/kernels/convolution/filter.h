// A convolution's weights, prepared for the method that suits their shape.
#pragma once

#include <memory>

#include "kernels/primitives/gemm.h"
#include "kernels/primitives/window.h"

namespace epkit {

// The checked sizes of weights in ONNX's layout: [outputs, inputs per group, kernel...].
struct FilterShape {
  FilterShape(const Shape& weights, int64_t groups);

  int64_t inputs() const { return groups * group_inputs; }
  int64_t outputs() const { return groups * group_outputs; }

  int64_t groups, group_inputs, group_outputs;
  Shape kernel;
};

// One channels-last convolution. `out` has a row per output pixel of the batch.
struct Convolution {
  const Window& window;
  int64_t batch;
  const float* x;
  GemmOutput out;
  // For the depthwise filter: `x` may be a ring of whole rows, with pixel p at p % ring_pixels.
  int64_t ring_pixels = INT64_MAX;

  int64_t pixels() const { return batch * window.output.count(); }
};

class Filter {
 public:
  virtual ~Filter() = default;
  virtual void convolve(Run& run, const Convolution& convolution) const = 0;

  // Computes `count` pixels into the first rows of `out`. For use inside a parallel task.
  virtual void convolve_part(Worker&, const Convolution&, int64_t /*first*/,
                             int64_t /*count*/) const {
    throw std::logic_error("this filter cannot work in parts");
  }
};

// `scale` has a factor per output channel, or is null.
std::unique_ptr<Filter> make_gemm_filter(const FilterShape& shape, const float* weights,
                                         const float* scale, Precision precision = {});
// For one input and one output per group.
std::unique_ptr<Filter> make_depthwise_filter(const FilterShape& shape, const float* weights,
                                              const float* scale);
// For one group, 3 x 3 taps and no stride or dilation. `size` is that of an output tile: 2 or 4.
// Any other kernel gets the filter along lines that winograd.h describes, whose tiles are of 4.
std::unique_ptr<Filter> make_winograd_filter(const FilterShape& shape, const float* weights,
                                             const float* scale, int size);

}  // namespace epkit
