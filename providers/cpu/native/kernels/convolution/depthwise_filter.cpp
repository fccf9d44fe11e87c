// Convolution in which each channel has a kernel of its own, vectorised across channels.
#include "kernels/convolution/filter.h"

namespace epkit {
namespace {

class DepthwiseFilter final : public Filter {
 public:
  DepthwiseFilter(const FilterShape& shape, const float* weights, const float* scale)
      : channels_(shape.groups), taps_(shape.kernel.count()), weights_(channels_ * taps_) {
    for (int64_t channel = 0; channel < channels_; ++channel) {
      for (int64_t tap = 0; tap < taps_; ++tap) {
        weights_.data()[tap * channels_ + channel] =
            weights[channel * taps_ + tap] * (scale ? scale[channel] : 1);
      }
    }
  }

  void convolve(Run& run, const Convolution& c) const override {
    run.parallel_ranges(c.pixels(), channels_ * taps_ / 4.0, [&](int64_t begin, int64_t end) {
      convolve_pixels({c.window, c.batch, c.x, c.out.at(begin, 0)}, begin, end - begin);
    });
  }

  void convolve_part(Worker&, const Convolution& c, int64_t first, int64_t count) const override {
    convolve_pixels(c, first, count);
  }

 private:
  void convolve_pixels(const Convolution& c, int64_t first, int64_t count) const {
    std::vector<const float*> pointers;
    for_each_stretch(c.window, first, first + count, [&](const Stretch& stretch) {
      const int64_t taps = std::ssize(stretch.taps);
      pointers.resize(2 * taps);
      for (int64_t i = 0; i < taps; ++i) {
        pointers[i] = c.x + stretch.taps[i].pixel % c.ring_pixels * channels_;
        pointers[taps + i] = weights_.data() + stretch.taps[i].index * channels_;
      }
      const GemmOutput out = c.out.at(stretch.first - first, 0);
      simd::table().depthwise({.pixels = stretch.count,
                               .channels = channels_,
                               .taps = taps,
                               .inputs = pointers.data(),
                               .input_step = c.window.strides.back() * channels_,
                               .weights = pointers.data() + taps,
                               .bias = out.bias,
                               .residual = out.residual,
                               .activation = out.activation,
                               .output = out.c});
    });
  }

  int64_t channels_, taps_;
  HeapArray<float> weights_;  // [tap, channel]
};

}  // namespace

std::unique_ptr<Filter> make_depthwise_filter(const FilterShape& shape, const float* weights,
                                              const float* scale) {
  return std::make_unique<DepthwiseFilter>(shape, weights, scale);
}

}  // namespace epkit
