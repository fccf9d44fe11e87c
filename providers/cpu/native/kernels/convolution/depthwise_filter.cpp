// Convolution in which each channel has a kernel of its own, vectorised across channels.
#include "kernels/convolution/filter.h"
#include "kernels/convolution/window_lines.h"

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
  static constexpr int64_t kMaxLines = 16;

  // Null unless the image has at most two axes, and its rows suit such a loop.
  static simd::DepthwiseLoop row_loop(const Window& window) {
    const int64_t width = window.kernel.back();
    const bool suits = window.rank() <= 2 && window.kernel[0] <= kMaxLines &&
                       window.dilations.back() == 1 && window.pads_before.back() <= width / 2 &&
                       window.pads_after.back() <= width / 2;
    return suits ? simd::table().depthwise_row(width, window.strides.back()) : nullptr;
  }

  void convolve_pixels(const Convolution& c, int64_t first, int64_t count) const {
    if (const simd::DepthwiseLoop loop = row_loop(c.window)) {
      convolve_rows(loop, c, first, count);
    } else {
      convolve_stretches(c, first, count);
    }
  }

  void convolve_rows(simd::DepthwiseLoop loop, const Convolution& c, int64_t first,
                     int64_t count) const {
    const Window& window = c.window;
    const WindowLines lines(window);
    const int64_t width = window.output.back();
    for (int64_t pixel = first; pixel < first + count;) {
      const int64_t column = pixel % width;
      const int64_t pixels = std::min(width - column, first + count - pixel);
      const float *inputs[kMaxLines], *weights[kMaxLines];
      int64_t inside = 0;
      const WindowLines::Place place = lines.place(pixel / width);
      for (int64_t line = 0; line < lines.count; ++line) {
        if (const int64_t start = lines.first_pixel(place, line); start >= 0) {
          inputs[inside] = c.x + start % c.ring_pixels * channels_;
          weights[inside++] = weights_.data() + line * window.kernel.back() * channels_;
        }
      }
      const GemmOutput out = c.out.at(pixel - first, 0);
      loop({.pixels = pixels,
            .channels = channels_,
            .lines = inside,
            .inputs = inputs,
            .weights = weights,
            .input_pixels = window.input.back(),
            .origin = column * window.strides.back() - window.pads_before.back(),
            .bias = out.bias,
            .residual = out.residual,
            .activation = out.activation,
            .output = out.c});
      pixel += pixels;
    }
  }

  void convolve_stretches(const Convolution& c, int64_t first, int64_t count) const {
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
