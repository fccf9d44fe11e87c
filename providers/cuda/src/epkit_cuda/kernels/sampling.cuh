// Reading a tensor between its elements, as GridSample does.

#pragma once

#include "common.cuh"

namespace epkit {

enum class Padding { kZeros, kBorder, kReflection };

// kTaps is 1 for the nearest element, 2 for linear interpolation and 4 for cubic.
template <int kTaps, Padding kPadding, bool kAlignsCorners>
struct Sampler {
  // Takes three arguments for each axis: the coordinate from -1 to 1, the size and the stride.
  template <typename T, typename... Rest>
  __device__ static f32 read(const T* origin, f32 unit, i32 size, i32 stride, Rest... rest) {
    // Not fused into one rounding, which would move the ties between nearest elements.
    f32 x = kAlignsCorners ? (unit + 1) / 2 * (size - 1) : (__fmul_rn(unit + 1, size) - 1) / 2;
    // Further out, every tap is padding anyway. NaN is sent there too.
    x = fminf(fmaxf(mirrored(x, size), -4.0f), size + 3.0f);
    const i32 first = kTaps == 1 ? rintf(x) : floorf(x) + 1 - kTaps / 2;
    f32 sum = 0;
#pragma unroll
    for (i32 tap = first; tap < first + kTaps; ++tap) {
      i32 index = tap;
      if (index < 0 || index >= size) {
        if (kPadding == Padding::kZeros) continue;
        index = max(0, min(static_cast<i32>(mirrored(tap, size)), size - 1));
      }
      sum += weight(fabsf(tap - x)) * read(origin + index * stride, rest...);
    }
    return sum;
  }

  template <typename T>
  __device__ static f32 read(const T* element) {
    return widen(*element);
  }

  __device__ static f32 mirrored(f32 x, i32 size) {
    const f32 low = kAlignsCorners ? 0.0f : -0.5f;
    const f32 width = size - 1 - 2 * low;
    if (kPadding != Padding::kReflection || (x >= low && x <= low + width)) return x;
    const f32 phase = width > 0 ? fmodf(fabsf(x - low), 2 * width) : 0.0f;
    return low + fminf(phase, 2 * width - phase);
  }

  __device__ static f32 weight(f32 distance) {
    if (kTaps < 4) return kTaps == 1 ? 1 : 1 - distance;
    constexpr f32 kSlope = -0.75f;
    if (distance <= 1) return ((kSlope + 2) * distance - (kSlope + 3)) * distance * distance + 1;
    return (((distance - 5) * distance + 8) * distance - 4) * kSlope;
  }
};

}  // namespace epkit
