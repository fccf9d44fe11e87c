// Depthwise convolution along a row of an image, for the common widths and strides of a kernel.
// Unlike a WindowRow, a row includes its padded ends, which are most of a small image.
#pragma once

#include "simd/elementwise.h"

namespace epkit::simd {
namespace {

// Keeps a stepping address in one register. GCC would work out all its values ahead, and spill
// them.
template <class T>
EPKIT_INLINE T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

// Each input is loaded once for all the pixels whose windows hold it. Only the outermost inputs of
// a tile can be padding.
template <int Width, int Stride, int Pixels, int Vectors>
EPKIT_INLINE void depthwise_tile(const DepthwiseRow& row, const Finish& finish, int64_t pixel,
                                 int64_t channel, int64_t lanes) {
  constexpr int kPlaces = (Pixels - 1) * Stride + Width;
  const int64_t channels = row.channels;
  const int64_t origin = row.origin + pixel * Stride;
  const int64_t first_inside = -origin, end_inside = row.input_pixels - origin;
  Vec sums[Vectors][Pixels] = {};
  for (int64_t line = 0; line < row.lines; ++line) {
    EPKIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Vec weights[Width];
      const float* weight = row.weights[line] + channel + v * kLanes;
      EPKIT_UNROLL
      for (int tap = 0; tap < Width; ++tap, weight = opaque(weight + channels)) {
        weights[tap] = load(weight, lanes);
      }
      const float* input = row.inputs[line] + (origin * channels + channel + v * kLanes);
      EPKIT_UNROLL
      for (int place = 0; place < kPlaces; ++place, input = opaque(input + channels)) {
        if ((place < Width / 2 && place < first_inside) ||
            (place >= kPlaces - Width / 2 && place >= end_inside)) {
          continue;
        }
        const Vec x = load(input, lanes);
        EPKIT_UNROLL
        for (int p = 0; p < Pixels; ++p) {
          if (const int tap = place - p * Stride; 0 <= tap && tap < Width) {
            accumulate(sums[v][p], x, weights[tap]);
          }
        }
      }
    }
  }
  const auto for_each_sum = [&](auto body) EPKIT_INLINE_LAMBDA {
    int64_t at = pixel * channels + channel;
    EPKIT_UNROLL
    for (int p = 0; p < Pixels; ++p, at = opaque(at + channels)) {
      EPKIT_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        body(sums[v][p], v, at + v * kLanes);
      }
    }
  };
  if (const float* const bias = row.bias) {
    for_each_sum([&](Vec& sum, int v, int64_t)
                     EPKIT_INLINE_LAMBDA { sum += load(bias + channel + v * kLanes, lanes); });
  }
  if (const float* const residual = row.residual) {
    for_each_sum([&](Vec& sum, int, int64_t at)
                     EPKIT_INLINE_LAMBDA { sum += load(residual + at, lanes); });
  }
  if (finish.clips) {
    for_each_sum([&](Vec& sum, int, int64_t)
                     EPKIT_INLINE_LAMBDA { sum = clip(sum, finish.low, finish.high); });
  }
  float* const output = row.output;
  for_each_sum([&](Vec& sum, int, int64_t at)
                   EPKIT_INLINE_LAMBDA { store(output + at, sum, lanes); });
}

// Covers all channels of `count` pixels, which are at most `Pixels`.
template <int Width, int Stride, int Pixels>
void depthwise_pixels(const DepthwiseRow& row, int64_t pixel, int64_t count) {
  if constexpr (Pixels > 1) {
    if (count < Pixels) {
      return depthwise_pixels<Width, Stride, Pixels - 1>(row, pixel, count);
    }
  }
  const Finish finish(row.activation);
  const int64_t channels = row.channels;
  int64_t channel = 0;
  for (; channel + 2 * kLanes <= channels; channel += 2 * kLanes) {
    depthwise_tile<Width, Stride, Pixels, 2>(row, finish, pixel, channel, kLanes);
  }
  for (; channel < channels; channel += kLanes) {
    depthwise_tile<Width, Stride, Pixels, 1>(row, finish, pixel, channel, channels - channel);
  }
  if (finish.needs_pass) {
    float* const output = row.output + pixel * channels;
    activate(row.activation, output, output, Pixels * channels);
  }
}

template <int Width, int Stride>
void depthwise_row_of(const DepthwiseRow& row) {
  // Two vectors of sums for each pixel fill the registers that a line's weights and an input leave.
  constexpr int kPixels = kRegisters > 16 ? 7 : (kRegisters - Width - 1) / 2;
  const int64_t tiles = (row.pixels + kPixels - 1) / kPixels;
  const int64_t each = row.pixels / tiles, longer = row.pixels % tiles;
  for (int64_t tile = 0, pixel = 0; tile < tiles; ++tile) {
    const int64_t count = each + (tile < longer);
    depthwise_pixels<Width, Stride, kPixels>(row, pixel, count);
    pixel += count;
  }
}

inline DepthwiseLoop depthwise_row(int64_t width, int64_t stride) {
  if (stride == 1) {
    return width == 3   ? depthwise_row_of<3, 1>
           : width == 5 ? depthwise_row_of<5, 1>
           : width == 7 ? depthwise_row_of<7, 1>
                        : nullptr;
  }
  if (stride == 2) {
    return width == 3 ? depthwise_row_of<3, 2> : width == 5 ? depthwise_row_of<5, 2> : nullptr;
  }
  return nullptr;
}

}  // namespace
}  // namespace epkit::simd
