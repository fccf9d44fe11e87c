// The element types that C++ lacks: floats of 16 bits and fewer, and 4- and 2-bit integers.
//
// These work on one element. To convert a whole tensor, use convert.h.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "runtime/dtype.h"

namespace epkit {

// A binary float with a sign, an exponent and a mantissa: all narrow floats but E8M0.
struct FloatFormat {
  enum class Specials {
    kIeee,          // The top exponent holds the infinities and the NaNs.
    kNanOnly,       // The top code is NaN.
    kUnsignedZero,  // What would be -0 is NaN.
    kNone,
  };

  int exponent_bits, mantissa_bits, bias;
  Specials specials;

  constexpr uint32_t sign_bit() const { return 1u << (exponent_bits + mantissa_bits); }

  constexpr uint32_t largest_code() const {
    const uint32_t reserved = specials == Specials::kIeee      ? 1u << mantissa_bits
                              : specials == Specials::kNanOnly ? 1
                                                               : 0;
    return sign_bit() - 1 - reserved;
  }

  float decode(uint32_t code) const;

  // Rounds to nearest, ties to even. What is out of range becomes the largest number if `saturate`
  // or if the format has nothing else; otherwise infinity, or failing that NaN.
  uint32_t encode(double value, bool saturate) const {
    const uint32_t sign = std::signbit(value) ? sign_bit() : 0;
    if (std::isnan(value)) {
      return nan_code(sign);
    }
    const uint64_t code = round_magnitude(value);
    if (code <= largest_code()) {
      return code == 0 && specials == Specials::kUnsignedZero ? 0 : sign | code;
    }
    if (saturate || specials == Specials::kNone) {
      return sign | largest_code();
    }
    return specials == Specials::kIeee ? sign | (largest_code() + 1) : nan_code(sign);
  }

 private:
  // As if the exponent had no upper limit.
  uint64_t round_magnitude(double value) const {
    constexpr int kFractionBits = 52;
    constexpr uint64_t kLeadingOne = uint64_t{1} << kFractionBits;
    const auto bits = std::bit_cast<uint64_t>(std::fabs(value));
    const int above_subnormal = static_cast<int>(bits >> kFractionBits) - 1023 - (1 - bias);
    const int dropped = std::min(kFractionBits - mantissa_bits - std::min(above_subnormal, 0), 63);
    const uint64_t significand = kLeadingOne | (bits & (kLeadingOne - 1));
    const uint64_t almost_half = (uint64_t{1} << (dropped - 1)) - 1;
    const uint64_t rounded = (significand + almost_half + (significand >> dropped & 1)) >> dropped;
    return (static_cast<uint64_t>(std::max(above_subnormal, 0)) << mantissa_bits) + rounded;
  }

  uint32_t nan_code(uint32_t sign) const {
    switch (specials) {
      case Specials::kIeee:
        return sign | (largest_code() + 1) | 1u << (mantissa_bits - 1);
      case Specials::kNanOnly:
        return sign | (largest_code() + 1);
      case Specials::kUnsignedZero:
        return sign_bit();
      default:
        return sign ^ sign_bit();  // There is no NaN. This zero is what ml_dtypes gives.
    }
  }
};

constexpr std::optional<FloatFormat> float_format(DType dtype) {
  using enum FloatFormat::Specials;
  switch (dtype) {
    case DType::kFloat16:
      return FloatFormat{5, 10, 15, kIeee};
    case DType::kBfloat16:
      return FloatFormat{8, 7, 127, kIeee};
    case DType::kFloat8E4M3Fn:
      return FloatFormat{4, 3, 7, kNanOnly};
    case DType::kFloat8E4M3Fnuz:
      return FloatFormat{4, 3, 8, kUnsignedZero};
    case DType::kFloat8E5M2:
      return FloatFormat{5, 2, 15, kIeee};
    case DType::kFloat8E5M2Fnuz:
      return FloatFormat{5, 2, 16, kUnsignedZero};
    case DType::kFloat6E2M3:
      return FloatFormat{2, 3, 1, kNone};
    case DType::kFloat6E3M2:
      return FloatFormat{3, 2, 3, kNone};
    case DType::kFloat4E2M1:
      return FloatFormat{2, 1, 1, kNone};
    default:
      return std::nullopt;
  }
}

// The value of each of the 256 bytes, for a float type of one byte (E8M0 too); else null.
const float* byte_float_values(DType dtype);

// E8M0 holds powers of two alone, and has no sign.
enum class RoundMode { kUp, kDown, kNearest };
uint8_t encode_e8m0(double value, bool saturate, RoundMode mode);

// An integer in the low bits of a byte.
struct IntegerFormat {
  int bits;
  bool is_signed;

  constexpr int32_t lowest() const { return is_signed ? -(1 << (bits - 1)) : 0; }
  // Drops the bits that do not fit.
  constexpr uint8_t encode(int32_t value) const { return value & ((1 << bits) - 1); }
  constexpr int32_t decode(uint8_t code) const { return (encode(code) ^ -lowest()) + lowest(); }
};

constexpr std::optional<IntegerFormat> integer_format(DType dtype) {
  switch (dtype) {
    case DType::kUint4:
      return IntegerFormat{4, false};
    case DType::kInt4:
      return IntegerFormat{4, true};
    case DType::kUint2:
      return IntegerFormat{2, false};
    case DType::kInt2:
      return IntegerFormat{2, true};
    default:
      return std::nullopt;
  }
}

}  // namespace epkit
