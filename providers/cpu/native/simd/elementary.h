// Functions of one float that no other kernel absorbs as an activation.
#pragma once

#include "simd/functions.h"

namespace epkit::simd {
namespace {

// Ties go to the even neighbour.
EPKIT_INLINE Vec round(Vec x) {
  constexpr float kFirstWithoutFraction = 0x1p23f;
  const Vec a = magnitude(x);
  return a < kFirstWithoutFraction
             ? with_sign_of(a + kFirstWithoutFraction - kFirstWithoutFraction, x)
             : x;
}

EPKIT_INLINE Vec floor(Vec x) {
  const Vec nearest = round(x);
  return nearest > x ? nearest - 1 : nearest;
}

// ln(1 + f) for 1 + f between the square roots of 1/2 and 2, from the series of 2 * atanh(s).
EPKIT_INLINE Vec log_near_one(Vec f) {
  const Vec s = f / (2 + f);
  const Vec tail = s * s * polynomial(s * s, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  return f - s * (f - tail);
}

EPKIT_INLINE Vec log(Vec x) {
  const IntVec subnormal = x < 0x1p-126f;
  const IntVec scaled = bits(magnitude(subnormal ? x * 0x1p23f : x));
  const IntVec from_root_half = scaled - bits(splat(0.707106781f));
  const Vec mantissa = from_bits(scaled - (from_root_half & ~0x7fffff));
  const Vec exponent = __builtin_convertvector((from_root_half >> 23) - (subnormal & 23), Vec);
  const Vec result =
      log_near_one(mantissa - 1) - exponent * 2.12194440e-4f + exponent * 0.693359375f;
  const Vec special = x == 0 ? splat(-kInfinity) : x < 0 ? splat(__builtin_nanf("")) : x;
  return (x > 0) & (x < kInfinity) ? result : special;
}

EPKIT_INLINE Vec softplus(Vec x) {
  const Vec e = exp_of_negative(-magnitude(x));
  const IntVec halved = e > 0.414213562f;
  const Vec log_one_plus_e =
      log_near_one(halved ? (e - 1) * 0.5f : e) + (halved ? splat(0.693147181f) : Vec{});
  return at_least(x, Vec{}) + log_one_plus_e;
}

// tanh(softplus(x)) is n / (n + 2), where n = e^x * (e^x + 2).
EPKIT_INLINE Vec mish(Vec x) {
  const Vec e = exp(at_most(x, splat(20)));
  const Vec n = e * (e + 2);
  return x * (n / (n + 2));
}

// e^x - 1, for x <= 0.
EPKIT_INLINE Vec expm1_of_negative(Vec x) {
  const Vec near_zero =
      x * polynomial(x, 1.0f, 1.0f / 2, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040);
  return x > -0.35f ? near_zero : exp_of_negative(x) - 1;
}

// The sine is good for angles up to this; larger ones need more digits of pi.
constexpr float kLargestAngle = 0x1p20f;

// The sine, or with `quarter` the cosine. The angle is reduced in double, so that the result keeps
// its relative accuracy next to its zeros, with or without fused multiply-add.
template <bool quarter>
EPKIT_INLINE Vec sine(Vec x) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  const Vec a = magnitude(x);
  const Vec shifted = (a * 0.318309886f - (quarter ? 0.5f : 0.0f)) + kRoundingShift;
  const Vec half_turns = (shifted - kRoundingShift) + (quarter ? 0.5f : 0.0f);
  const Doubles n = __builtin_convertvector(half_turns, Doubles);
  const Doubles rest =
      __builtin_convertvector(a, Doubles) - n * 0x1.921fb544p1 - n * 0x1.0b4611a626331p-33;
  const Vec r = __builtin_convertvector(rest, Vec);
  const Vec z = r * r;
  const Vec result = r + r * z *
                             polynomial(z, -1.0f / 6, 1.0f / 120, -1.0f / 5040, 1.0f / 362880,
                                        -1.0f / 39916800, 1.0f / 6227020800.0f);
  const IntVec sign = (bits(shifted) << 31) ^ (quarter ? ~IntVec{} : bits(x));
  return from_bits(bits(clip(result, -1, 1)) ^ (sign & INT32_MIN));
}

// Measured from the nearest of 0, pi / 4 and pi / 2, the angle is small enough for the series.
EPKIT_INLINE Vec arctangent(Vec x) {
  const Vec a = magnitude(x);
  const IntVec low = a < 0.414213562f;
  const IntVec high = a > 2.41421356f;
  const Vec base = low ? Vec{} : high ? splat(1.57079633f) : splat(0.785398163f);
  const Vec t = (low ? a : high ? splat(-1) : a - 1) / (low ? splat(1) : high ? a : a + 1);
  const Vec series = polynomial(t * t, -1.0f / 3, 1.0f / 5, -1.0f / 7, 1.0f / 9, -1.0f / 11,
                                1.0f / 13, -1.0f / 15, 1.0f / 17);
  return with_sign_of(base + (t + t * (t * t) * series), x);
}

template <class Function>
EPKIT_INLINE void map(const float* x, float* y, int64_t count, Function function) {
  for_each_vector(count, [&](int64_t at, int64_t lanes) {
    store(y + at, function(load(x + at, lanes)), lanes);
  });
}

template <bool quarter>
void map_sine(const float* x, float* y, int64_t count) {
  constexpr int64_t kBlock = 256;
  for (int64_t at = 0; at < count; at += kBlock) {
    const int64_t length = least(kBlock, count - at);
    Vec largest = {};
    for_each_vector(length, [&](int64_t offset, int64_t lanes) {
      largest = at_least(largest, magnitude(load(x + at + offset, lanes)));
    });
    if (max_of_lanes(largest) <= kLargestAngle) [[likely]] {
      map(x + at, y + at, length, [](Vec angle) { return sine<quarter>(angle); });
      continue;
    }
    for (int64_t i = at; i < at + length; ++i) {
      y[i] = quarter ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
    }
  }
}

void elementary(Elementary function, const float* x, float* y, int64_t count) {
  switch (function) {
    case Elementary::kSin:
      return map_sine<false>(x, y, count);
    case Elementary::kCos:
      return map_sine<true>(x, y, count);
    case Elementary::kAtan:
      return map(x, y, count, [](Vec v) { return arctangent(v); });
    case Elementary::kLog:
      return map(x, y, count, [](Vec v) { return log(v); });
    case Elementary::kSoftplus:
      return map(x, y, count, [](Vec v) { return softplus(v); });
    case Elementary::kMish:
      return map(x, y, count, [](Vec v) { return mish(v); });
    case Elementary::kFloor:
      return map(x, y, count, [](Vec v) { return floor(v); });
    case Elementary::kCeil:
      return map(x, y, count, [](Vec v) { return -floor(-v); });
    case Elementary::kRound:
      return map(x, y, count, [](Vec v) { return round(v); });
  }
}

void exponential_unit(const ExponentialUnit& unit, const float* x, float* y, int64_t count) {
  map(x, y, count, [unit](Vec v) {
    return v < 0 ? unit.depth * expm1_of_negative(v * unit.rate) : unit.slope * v;
  });
}

}  // namespace
}  // namespace epkit::simd
