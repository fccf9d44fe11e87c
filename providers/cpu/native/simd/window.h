// Sliding windows that treat each channel on its own: depthwise convolution and max pooling.
#pragma once

#include "simd/elementwise.h"

namespace epkit::simd {
namespace {

// `Window` gives start(row, channel, lanes), and step(sum, input, weight) for each tap.
template <class Window, int Pixels, int Vectors>
EPKIT_INLINE void window_tile(const WindowRow& row, const Finish& finish, int64_t pixel,
                              int64_t channel, int64_t lanes) {
  Vec sums[Pixels][Vectors];
  EPKIT_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const Vec start = Window::start(row, channel + v * kLanes, lanes);
    EPKIT_UNROLL
    for (int p = 0; p < Pixels; ++p) {
      sums[p][v] = start;
    }
  }
  const int64_t step = row.input_step;
  for (int64_t tap = 0; tap < row.taps; ++tap) {
    const float* input = row.inputs[tap] + pixel * step + channel;
    EPKIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec weight = Window::weight(row, tap, channel + v * kLanes, lanes);
      EPKIT_UNROLL
      for (int p = 0; p < Pixels; ++p) {
        sums[p][v] = Window::step(sums[p][v], load(input + p * step + v * kLanes, lanes), weight);
      }
    }
  }
  const int64_t channels = row.channels;
  float* output = row.output + pixel * channels + channel;
  const float* residual = row.residual ? row.residual + pixel * channels + channel : nullptr;
  EPKIT_UNROLL
  for (int p = 0; p < Pixels; ++p) {
    EPKIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int64_t at = p * channels + v * kLanes;
      const Vec result = residual ? sums[p][v] + load(residual + at, lanes) : sums[p][v];
      store(output + at, finish.clips ? clip(result, finish.low, finish.high) : result, lanes);
    }
  }
}

template <class Window, int Pixels, int Vectors>
EPKIT_INLINE void window_pixels(const WindowRow& row, const Finish& finish, int64_t pixel) {
  int64_t channel = 0;
  for (; channel + Vectors * kLanes <= row.channels; channel += Vectors * kLanes) {
    window_tile<Window, Pixels, Vectors>(row, finish, pixel, channel, kLanes);
  }
  for (; channel + kLanes <= row.channels; channel += kLanes) {
    window_tile<Window, Pixels, 1>(row, finish, pixel, channel, kLanes);
  }
  if (channel < row.channels) {
    window_tile<Window, Pixels, 1>(row, finish, pixel, channel, row.channels - channel);
  }
}

template <class Window>
void window_row(const WindowRow& row) {
  const Finish finish(row.activation);
  int64_t pixel = 0;
  for (; pixel + 4 <= row.pixels; pixel += 4) {
    window_pixels<Window, 4, 2>(row, finish, pixel);
  }
  for (; pixel + 2 <= row.pixels; pixel += 2) {
    window_pixels<Window, 2, 4>(row, finish, pixel);
  }
  if (pixel < row.pixels) {
    window_pixels<Window, 1, 4>(row, finish, pixel);
  }
  if (finish.needs_pass) {
    activate(row.activation, row.output, row.output, row.pixels * row.channels);
  }
}

struct Depthwise {
  EPKIT_INLINE static Vec start(const WindowRow& row, int64_t channel, int64_t lanes) {
    return row.bias ? load(row.bias + channel, lanes) : Vec{};
  }
  EPKIT_INLINE static Vec weight(const WindowRow& row, int64_t tap, int64_t channel,
                                 int64_t lanes) {
    return load(row.weights[tap] + channel, lanes);
  }
  EPKIT_INLINE static Vec step(Vec sum, Vec input, Vec weight) { return sum + input * weight; }
};

struct MaxPool {
  EPKIT_INLINE static Vec start(const WindowRow&, int64_t, int64_t) { return splat(-kInfinity); }
  EPKIT_INLINE static Vec weight(const WindowRow&, int64_t, int64_t, int64_t) { return Vec{}; }
  EPKIT_INLINE static Vec step(Vec largest, Vec input, Vec) { return at_least(largest, input); }
};

}  // namespace
}  // namespace epkit::simd
