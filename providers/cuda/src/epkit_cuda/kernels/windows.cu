// Pooling and depthwise convolution over three axes of a dense, channels-last tensor.
//
// Needs ELEMENT and WIDTH, the number of channels that a thread computes.

#include "epilogue.cuh"
#include "window.cuh"

using T = ELEMENT;

// One window's reach along one axis.
struct Reach {
  const Window& window;
  i32 start;

  // Takes this axis's coordinate off the end of a flat index.
  __device__ Reach(const Window& window, u32& index) : window(window) {
    const u32 count = window.stops;
    start = static_cast<i32>(index % count * window.stride - window.before);
    index /= count;
  }

  __device__ i32 width() const { return window.width; }
  __device__ i32 at(i32 tap) const { return start + tap * static_cast<i32>(window.dilation); }
  __device__ bool inside(i32 tap) const {
    return static_cast<u32>(at(tap)) < static_cast<u32>(window.size);
  }
  __device__ i32 descend(i32 outer, i32 tap) const {
    return outer * static_cast<i32>(window.size) + at(tap);
  }

  // With ceil_mode, the last window may reach beyond the padding too.
  __device__ i32 taps_within_padding() const {
    const i32 room = static_cast<i32>(window.size + window.after) - start;
    return min(width(), (room - 1) / static_cast<i32>(window.dilation) + 1);
  }
};

struct Neighbourhood {
  Reach z, y, x;
  i32 batch;

  // Calls `visit` with each pixel's index in the input and its tap's index in the window.
  template <typename Visit>
  __device__ void each_pixel(Visit visit) const {
#pragma unroll 1
    for (i32 i = 0; i < z.width(); ++i) {
      if (!z.inside(i)) continue;
#pragma unroll 1
      for (i32 j = 0; j < y.width(); ++j) {
        if (!y.inside(j)) continue;
        const i32 row = y.descend(z.descend(batch, i), j);
        for (i32 k = 0; k < x.width(); ++k) {
          if (x.inside(k)) visit(x.descend(row, k), (i * y.width() + j) * x.width() + k);
        }
      }
    }
  }
};

struct Windows {
  Window z, y, x;

  __device__ Neighbourhood around(u32 pixel) const {
    const Reach across(x, pixel);
    const Reach down(y, pixel);
    const Reach deep(z, pixel);
    return {deep, down, across, static_cast<i32>(pixel)};
  }
};

// Numbered as _Pooling in _lowering/pooling.py.
enum class Pooling { kMax, kSum, kAverage, kAverageWithPadding };

extern "C" __global__ void pool(const T* input, T* output, u32 count, u32 channels, Windows windows,
                                Pooling pooling) {
  const u32 offset = global_thread() * WIDTH;
  if (offset >= count) return;
  const Neighbourhood around = windows.around(offset / channels);
  const T* first = input + offset % channels;

  f32 results[WIDTH];
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    results[i] = pooling == Pooling::kMax ? -infinity() : 0.0f;
  }
  i32 visited = 0;
  around.each_pixel([&](i32 pixel, i32) {
    const auto values = load_pack<WIDTH>(first + pixel * channels);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const f32 value = widen(values[i]);
      results[i] = pooling == Pooling::kMax ? maximum(results[i], value) : results[i] + value;
    }
    ++visited;
  });

  f32 divisor = pooling == Pooling::kAverage ? visited : 1;
  if (pooling == Pooling::kAverageWithPadding) {
    divisor = around.z.taps_within_padding() * around.y.taps_within_padding() *
              around.x.taps_within_padding();
  }
  Pack<T, WIDTH> stored;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    stored[i] = narrow<T>(results[i] / divisor);
  }
  store_pack(output + offset, stored);
}

// `filters` has one row of channels for each tap.
extern "C" __global__ void depthwise(const T* input, const T* filters, u32 count, u32 channels,
                                     Windows windows, Epilogue<T> epilogue) {
  const u32 offset = global_thread() * WIDTH;
  if (offset >= count) return;
  const u32 channel = offset % channels;

  f32 sums[WIDTH] = {};
  windows.around(offset / channels).each_pixel([&](i32 pixel, i32 tap) {
    const auto values = load_pack<WIDTH>(input + pixel * channels + channel);
    const auto weights = load_pack<WIDTH>(filters + tap * channels + channel);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      sums[i] += widen(values[i]) * widen(weights[i]);
    }
  });
  epilogue.finish<WIDTH>(sums, offset, channel);
}
