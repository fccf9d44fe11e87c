// A DPU's arithmetic. A code c at fix point f means c / 2^f. Every op computes its result exactly,
// applies the activation, and rounds once, with ties going up. Images are height, width, channels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace epkit::vitisai {

using Code = std::int8_t;

enum class Activation { kNone, kRelu, kRelu6, kLeakyRelu };

// Turns exact results into codes.
struct Rounding {
  int exact_fix_point;
  int fix_point;
  Activation activation = Activation::kNone;
};

// How a window moves along one axis.
struct Axis {
  std::int64_t input, output, kernel, stride, dilation, pad;
  std::int64_t spacing = 1;  // A transposed convolution sees its input spread out, with zeros.

  // The index that a tap of the window reads, or -1 if it falls outside the input.
  std::int64_t source(std::int64_t position, std::int64_t tap) const {
    std::int64_t index = position * stride + tap * dilation - pad;
    if (spacing != 1) index = index % spacing == 0 ? index / spacing : -1;
    return index >= 0 && index < input ? index : -1;
  }
};

struct Window {
  Axis rows, columns;
  std::int64_t channels;
};

struct Filter {
  std::vector<std::int16_t> weights;  // Widened, which lets a CPU multiply and add them in pairs.
  std::vector<std::int64_t> bias;     // At the exact fix point, one for each output channel.
  int sum_shift;                      // Brings a sum of products to the exact fix point.
};

void convolve(const Window&, const Filter&, Rounding, const Code* input, Code* output);
void convolve_depthwise(const Window&, const Filter&, Rounding, const Code* input, Code* output);
void max_pool(const Window&, Rounding, const Code* input, Code* output);
void average_pool(const Window&, int multiplier, Rounding, const Code* input, Code* output);

void add(const Code* a, int a_shift, const Code* b, int b_shift, Rounding, std::span<Code> output);
void multiply(const Code* a, const Code* b, Rounding, std::span<Code> output);
void hard_sigmoid(const Code* input, int input_fix_point, int fix_point, std::span<Code> output);
void rescale(const Code* input, Rounding, std::span<Code> output);

}  // namespace epkit::vitisai
