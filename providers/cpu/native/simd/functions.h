// Transcendental functions and activations on vectors. The polynomials are minimax fits on the
// stated intervals, and results are within a few units in the last place unless noted.
#pragma once

#include "simd/table.h"
#include "simd/vector.h"

namespace epkit::simd {
namespace {

// Coefficients from the constant term up.
template <class... Rest>
EPKIT_INLINE Vec polynomial(Vec x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return polynomial(x, rest...) * x + first;
  }
}

// Adding this leaves a small number rounded to an integer, in the low bits of the sum.
constexpr float kRoundingShift = 0x1.8p23f;
constexpr float kLog2OfE = 1.44269504f;

// x = exponent * ln 2 + ln(mantissa)
struct ExpParts {
  Vec mantissa;
  IntVec exponent;
};

EPKIT_INLINE ExpParts exp_parts(Vec x) {
  const Vec shifted = x * kLog2OfE + kRoundingShift;
  const Vec n = shifted - kRoundingShift;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two pieces
  const Vec mantissa = polynomial(r, 1.0f, 1.0f, 0.49999994f, 0.166665211f, 0.0416683964f,
                                  0.00836872403f, 0.00138139632f);
  return {mantissa, bits(shifted) - bits(splat(kRoundingShift))};
}

EPKIT_INLINE Vec power_of_two(IntVec exponent) {
  return from_bits((exponent + 127) << 23);
}

EPKIT_INLINE Vec exp(Vec x) {
  const auto [mantissa, exponent] = exp_parts(clip(x, -104.0f, 89.0f));
  // Scale in two steps, so that the result can reach both the subnormals and infinity.
  const IntVec half = exponent >> 1;
  return mantissa * power_of_two(half) * power_of_two(exponent - half);
}

// For x <= 0. Gives zero in place of subnormals, which would slow down all that follows.
EPKIT_INLINE Vec exp_of_negative(Vec x) {
  const auto [mantissa, exponent] = exp_parts(x);
  return x < -87.0f ? Vec{} : mantissa * power_of_two(exponent);
}

struct Exp2Parts {
  Vec mantissa, power;
};

// 2^(x * factor) = mantissa * power, in few operations. The exponent must round to between -127,
// where the power is zero, and 128, where it is infinite. The mantissa is within 3e-7.
EPKIT_INLINE Exp2Parts exp2_parts(Vec x, float factor = 1) {
  const Vec shifted = x * factor + (kRoundingShift + 127);
  const Vec fraction = x * factor - (shifted - (kRoundingShift + 127));
  return {polynomial(fraction, 1.0f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151392f,
                     0.00132647716f),
          from_bits(bits(shifted) << 23)};
}

// x * sigmoid(u), given -u * log2(e). The rounding of that exponent matters only far out in the
// negative tail, so the absolute error is below 3e-7 * |x|.
EPKIT_INLINE Vec gated(Vec x, Vec exponent) {
  const auto [mantissa, power] = exp2_parts(clip(exponent, -127, 128));
  return x / (mantissa * power + 1);
}

EPKIT_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_of_negative(-magnitude(x));
  return (x < 0 ? e : splat(1)) / (1 + e);
}

EPKIT_INLINE Vec tanh(Vec x) {
  const Vec a = magnitude(x);
  const Vec e = exp_of_negative(-2 * a);
  const Vec near_zero = a * polynomial(a * a, 1.0f, -0.333333194f, 0.133326024f, -0.0538538583f,
                                       0.0210777577f, -0.00628247159f);
  return with_sign_of(a < 0.55f ? near_zero : (1 - e) / (1 + e), x);
}

EPKIT_INLINE Vec erf(Vec x) {
  const Vec a = at_most(magnitude(x), splat(4));
  const Vec near_zero = a * polynomial(a * a, 1.12837911f, -0.376125336f, 0.112822302f,
                                       -0.0267819613f, 0.00501623377f, -0.00061113172f);
  const Vec log_erfc = polynomial(a, -0.000436374423f, -1.12659073f, -0.639175236f, -0.102024093f,
                                  0.0212247875f, -0.00276948675f, 0.000165592268f);
  return with_sign_of(a < 0.9f ? near_zero : 1 - exp_of_negative(log_erfc), x);
}

// max(x, 0) - |x| * tail(|x|), where tail is that of the normal distribution. Its logarithm is
// nearly a parabola, so one polynomial covers [0, 6]. The absolute error is below 4e-7.
EPKIT_INLINE Vec gelu(Vec x) {
  const Vec a = at_most(magnitude(x), splat(6));
  const Vec log2_tail =
      polynomial(a, -0.999999464f, -1.1511333f, -0.458985299f, -0.0531312339f, 0.00790583249f,
                 -0.000716052251f, 2.55519117e-05f, 4.32542578e-07f);
  const auto [mantissa, power] = exp2_parts(log2_tail);
  return at_least(x, Vec{}) - a * power * mantissa;
}

// 1 + tanh(u) is 2 * sigmoid(2 * u).
EPKIT_INLINE Vec gelu_tanh(Vec x) {
  return gated(x, x * polynomial(x * x, -1.59576912f * kLog2OfE, -0.0713548163f * kLog2OfE));
}

EPKIT_INLINE Vec sqrt(Vec x) {
  EPKIT_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    x[lane] = __builtin_sqrtf(x[lane]);
  }
  return x;
}

// Calls `body` with the activation as a function of a vector, so that loops need not branch on it.
template <class Body>
EPKIT_INLINE void with_function(const Activation& activation, Body body) {
  const float alpha = activation.alpha;
  const float beta = activation.beta;
  switch (activation.kind) {
    case Activation::Kind::kNone:
      return body([](Vec x) { return x; });
    case Activation::Kind::kClip:
      return body([=](Vec x) { return clip(x, alpha, beta); });
    case Activation::Kind::kLeakyRelu:
      return body([=](Vec x) { return x < 0 ? alpha * x : x; });
    case Activation::Kind::kHardSigmoid:
      return body([=](Vec x) { return clip(alpha * x + beta, 0, 1); });
    case Activation::Kind::kHardSwish:
      return body([](Vec x) { return x * clip(x * (1.0f / 6) + 0.5f, 0, 1); });
    case Activation::Kind::kSigmoid:
      return body([](Vec x) { return sigmoid(x); });
    case Activation::Kind::kSwish:
      return body([=](Vec x) { return gated(x, -kLog2OfE * alpha * x); });
    case Activation::Kind::kTanh:
      return body([](Vec x) { return tanh(x); });
    case Activation::Kind::kGelu:
      return body([](Vec x) { return gelu(x); });
    case Activation::Kind::kGeluTanh:
      return body([](Vec x) { return gelu_tanh(x); });
    case Activation::Kind::kErf:
      return body([](Vec x) { return erf(x); });
    case Activation::Kind::kExp:
      return body([](Vec x) { return exp(x); });
    case Activation::Kind::kSqrt:
      return body([](Vec x) { return sqrt(x); });
  }
}

}  // namespace
}  // namespace epkit::simd
