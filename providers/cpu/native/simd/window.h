// Sliding windows that treat each channel on its own: depthwise convolution and max pooling.
#pragma once

#include "simd/elementwise.h"

namespace epkit::simd {
namespace {

// `Window` gives a sum's first value, kStart, and step(sum, input, weight) for each tap. The taps
// come in runs of `Run`. Within a run, tap t + 1 of a pixel reads the same input as tap t of the
// next pixel, so one load serves several.
template <class Window, int Pixels, int Vectors, int Run = 1>
EPKIT_INLINE void window_tile(const WindowRow& row, const Finish& finish, int64_t pixel,
                              int64_t channel, int64_t lanes) {
  Vec sums[Pixels][Vectors];
  EPKIT_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    EPKIT_UNROLL
    for (int p = 0; p < Pixels; ++p) {
      sums[p][v] = splat(Window::kStart);
    }
  }
  const int64_t step = row.input_step;
  for (int64_t tap = 0; tap < row.taps; tap += Run) {
    const float* input = row.inputs[tap] + pixel * step + channel;
    EPKIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Vec weights[Run];
      EPKIT_UNROLL
      for (int t = 0; t < Run; ++t) {
        weights[t] = Window::weight(row, tap + t, channel + v * kLanes, lanes);
      }
      EPKIT_UNROLL
      for (int place = 0; place < Pixels + Run - 1; ++place) {
        const Vec x = load(input + place * step + v * kLanes, lanes);
        EPKIT_UNROLL
        for (int t = 0; t < Run; ++t) {
          if (const int p = place - t; 0 <= p && p < Pixels) {
            Window::step(sums[p][v], x, weights[t]);
          }
        }
      }
    }
  }
  if (row.bias) {
    EPKIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec bias = load(row.bias + channel + v * kLanes, lanes);
      EPKIT_UNROLL
      for (int p = 0; p < Pixels; ++p) {
        sums[p][v] += bias;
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

template <class Window, int Pixels, int Vectors, int Run = 1>
EPKIT_INLINE void window_pixels(const WindowRow& row, const Finish& finish, int64_t pixel) {
  int64_t channel = 0;
  for (; channel + Vectors * kLanes <= row.channels; channel += Vectors * kLanes) {
    window_tile<Window, Pixels, Vectors, Run>(row, finish, pixel, channel, kLanes);
  }
  for (; channel + kLanes <= row.channels; channel += kLanes) {
    window_tile<Window, Pixels, 1>(row, finish, pixel, channel, kLanes);
  }
  if (channel < row.channels) {
    window_tile<Window, Pixels, 1>(row, finish, pixel, channel, row.channels - channel);
  }
}

template <class Window, int Run = 1>
void window_row(const WindowRow& row) {
  const Finish finish(row.activation);
  int64_t pixel = 0;
  for (; pixel + 4 <= row.pixels; pixel += 4) {
    window_pixels<Window, 4, 2, Run>(row, finish, pixel);
  }
  for (; pixel + 2 <= row.pixels; pixel += 2) {
    window_pixels<Window, 2, 4, Run>(row, finish, pixel);
  }
  if (pixel < row.pixels) {
    window_pixels<Window, 1, 4>(row, finish, pixel);
  }
  if (finish.needs_pass) {
    activate(row.activation, row.output, row.output, row.pixels * row.channels);
  }
}

struct Depthwise {
  static constexpr float kStart = 0;
  EPKIT_INLINE static Vec weight(const WindowRow& row, int64_t tap, int64_t channel,
                                 int64_t lanes) {
    return load(row.weights[tap] + channel, lanes);
  }
  EPKIT_INLINE static void step(Vec& sum, Vec input, Vec weight) { accumulate(sum, input, weight); }
};

bool has_runs_of(const WindowRow& row, int64_t length) {
  for (int64_t tap = 0; tap < row.taps; ++tap) {
    if (tap % length != 0 && row.inputs[tap] - row.inputs[tap - 1] != row.input_step) {
      return false;
    }
  }
  return row.pixels > 1 && row.taps % length == 0;
}

void depthwise(const WindowRow& row) {
  if (has_runs_of(row, 3)) {
    window_row<Depthwise, 3>(row);
  } else if (has_runs_of(row, 5)) {
    window_row<Depthwise, 5>(row);
  } else if (has_runs_of(row, 7)) {
    window_row<Depthwise, 7>(row);
  } else {
    window_row<Depthwise>(row);
  }
}

struct MaxPool {
  static constexpr float kStart = -kInfinity;
  EPKIT_INLINE static Vec weight(const WindowRow&, int64_t, int64_t, int64_t) { return Vec{}; }
  EPKIT_INLINE static void step(Vec& largest, Vec input, Vec) {
    // Where the input is NaN the comparison sets every bit, which makes a NaN too.
    largest = from_bits(bits(at_least(largest, input)) | (input != input));
  }
};

}  // namespace
}  // namespace epkit::simd
