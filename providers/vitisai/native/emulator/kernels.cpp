#include "emulator/kernels.h"

#include <algorithm>

// The loops below are written for the compiler to vectorise, once for each instruction set.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define EPKIT_VECTORISED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define EPKIT_VECTORISED
#endif

namespace epkit::vitisai {
namespace {

using std::int16_t;
using std::int32_t;
using std::int64_t;

// A `Rounding` worked out so that applying it takes no branch.
class Rounder {
 public:
  explicit Rounder(Rounding rounding) {
    int shift = rounding.exact_fix_point - rounding.fix_point;
    if (rounding.activation == Activation::kLeakyRelu) {
      positive_gain_ = 256;
      negative_gain_ = 26;
      shift += 8;
    } else if (rounding.activation != Activation::kNone) {
      negative_gain_ = 0;
    }
    if (rounding.activation == Activation::kRelu6 && rounding.fix_point <= 4) highest_ = 96;
    right_ = std::clamp(shift, 0, 62);
    left_ = std::clamp(-shift, 0, 8);  // Any more saturates just the same.
    half_ = (int64_t{1} << right_) >> 1;
  }

  Code operator()(int64_t exact) const {
    const int64_t rounded =
        (exact * (exact < 0 ? negative_gain_ : positive_gain_) + half_) >> right_;
    const int64_t scaled = std::clamp<int64_t>(rounded, -128, 127) << left_;
    return static_cast<Code>(std::clamp<int64_t>(scaled, -128, highest_));
  }

 private:
  int64_t positive_gain_ = 1, negative_gain_ = 1, highest_ = 127, half_;
  int right_, left_;
};

// Calls `visit(tap, pixel)` for the taps of one output pixel's window that lie inside the image.
template <typename Visit>
void for_each_tap(const Window& window, int64_t pixel, const Code* input, Visit visit) {
  const auto& [rows, columns, channels] = window;
  for (int64_t i = 0; i < rows.kernel; ++i) {
    const int64_t row = rows.source(pixel / columns.output, i);
    if (row < 0) continue;
    for (int64_t j = 0; j < columns.kernel; ++j) {
      const int64_t column = columns.source(pixel % columns.output, j);
      if (column < 0) continue;
      visit(i * columns.kernel + j, input + (row * columns.input + column) * channels);
    }
  }
}

// Folds each channel of each window with `fold(total, code, weight_index)`, then `finish`es it.
template <typename Fold, typename Finish>
void reduce_windows(const Window& window, const Code* input, Code* output, int32_t initial,
                    Fold fold, Finish finish) {
  const int64_t channels = window.channels;
  std::vector<int32_t> storage(channels);
  int32_t* totals = storage.data();
  for (int64_t pixel = 0; pixel < window.rows.output * window.columns.output; ++pixel) {
    std::fill_n(totals, channels, initial);
    for_each_tap(window, pixel, input, [=](int64_t tap, const Code* codes) {
      for (int64_t c = 0; c < channels; ++c) {
        totals[c] = fold(totals[c], codes[c], tap * channels + c);
      }
    });
    for (int64_t c = 0; c < channels; ++c) {
      output[pixel * channels + c] = finish(totals[c], c);
    }
  }
}

}  // namespace

EPKIT_VECTORISED
void convolve(const Window& window, const Filter& filter, Rounding rounding, const Code* input,
              Code* output) {
  constexpr int kPixels = 8;  // Computed together, so that they share each load of weights.
  const Rounder round(rounding);
  const int64_t channels = window.channels;
  const int64_t depth = window.rows.kernel * window.columns.kernel * channels;
  const int64_t pixels = window.rows.output * window.columns.output;
  const int64_t filters = std::ssize(filter.bias);
  std::vector<int16_t> patches(kPixels * depth);

  for (int64_t first = 0; first < pixels; first += kPixels) {
    const int64_t count = std::min<int64_t>(kPixels, pixels - first);
    std::ranges::fill(patches, 0);
    for (int64_t p = 0; p < count; ++p) {
      for_each_tap(window, first + p, input, [&](int64_t tap, const Code* codes) {
        std::copy_n(codes, channels, &patches[p * depth + tap * channels]);
      });
    }
    for (int64_t f = 0; f < filters; ++f) {
      const int16_t* weights = &filter.weights[f * depth];
      int32_t sums[kPixels] = {};
      for (int64_t k = 0; k < depth; ++k) {
        for (int p = 0; p < kPixels; ++p) {
          sums[p] += patches[p * depth + k] * weights[k];
        }
      }
      for (int64_t p = 0; p < count; ++p) {
        const int64_t exact = (int64_t{sums[p]} << filter.sum_shift) + filter.bias[f];
        output[(first + p) * filters + f] = round(exact);
      }
    }
  }
}

EPKIT_VECTORISED
void convolve_depthwise(const Window& window, const Filter& filter, Rounding rounding,
                        const Code* input, Code* output) {
  const Rounder round(rounding);
  const int16_t* weights = filter.weights.data();
  const int64_t* bias = filter.bias.data();
  const int shift = filter.sum_shift;
  reduce_windows(
      window, input, output, 0,
      [=](int32_t sum, Code code, int64_t index) { return sum + code * weights[index]; },
      [=](int64_t sum, int64_t channel) { return round((sum << shift) + bias[channel]); });
}

EPKIT_VECTORISED
void max_pool(const Window& window, Rounding rounding, const Code* input, Code* output) {
  const Rounder round(rounding);
  reduce_windows(
      window, input, output, -128,
      [](int32_t most, Code code, int64_t) { return std::max<int32_t>(most, code); },
      [=](int64_t most, int64_t) { return round(most); });
}

EPKIT_VECTORISED
void average_pool(const Window& window, int multiplier, Rounding rounding, const Code* input,
                  Code* output) {
  const Rounder round(rounding);
  reduce_windows(
      window, input, output, 0, [](int32_t sum, Code code, int64_t) { return sum + code; },
      [=](int64_t sum, int64_t) { return round(sum * multiplier); });
}

EPKIT_VECTORISED
void add(const Code* a, int a_shift, const Code* b, int b_shift, Rounding rounding,
         std::span<Code> output) {
  const Rounder round(rounding);
  for (std::size_t i = 0; i < output.size(); ++i) {
    output[i] = round((int64_t{a[i]} << a_shift) + (int64_t{b[i]} << b_shift));
  }
}

EPKIT_VECTORISED
void multiply(const Code* a, const Code* b, Rounding rounding, std::span<Code> output) {
  const Rounder round(rounding);
  for (std::size_t i = 0; i < output.size(); ++i) {
    output[i] = round(a[i] * b[i]);
  }
}

// clamp(x + 3, 0, 6) * 2731 / 2^14, where the last factor is a DPU's one sixth.
void hard_sigmoid(const Code* input, int input_fix_point, int fix_point, std::span<Code> output) {
  const int common = std::max(input_fix_point, 0);
  const int64_t three = int64_t{3} << common;
  const Rounder round({common + 14, fix_point});
  for (std::size_t i = 0; i < output.size(); ++i) {
    const int64_t x = int64_t{input[i]} << (common - input_fix_point);
    output[i] = round(std::clamp<int64_t>(x + three, 0, 2 * three) * 2731);
  }
}

void rescale(const Code* input, Rounding rounding, std::span<Code> output) {
  if (rounding.exact_fix_point == rounding.fix_point) {
    std::copy_n(input, output.size(), output.data());
  } else {
    std::transform(input, input + output.size(), output.data(), Rounder(rounding));
  }
}

}  // namespace epkit::vitisai
