#include "kernels/primitives/narrow_types.h"

#include <array>

namespace epkit {
namespace {

constexpr int kE8M0Bias = 127;
constexpr uint8_t kE8M0Nan = 255;

using ByteValues = std::array<float, 256>;

bool is_byte_float(DType dtype) {
  return dtype == DType::kFloat8E8M0 || (float_format(dtype) && size_of(dtype) == 1);
}

float decode_byte(DType dtype, int code) {
  if (const auto format = float_format(dtype)) {
    return format->decode(code);
  }
  return code == kE8M0Nan ? NAN : std::ldexp(1.0f, code - kE8M0Bias);
}

const auto kByteValues = [] {
  std::array<ByteValues, kDTypeCount> values = {};
  for (int type = 0; type < kDTypeCount; ++type) {
    for (int code = 0; code < 256 && is_byte_float(static_cast<DType>(type)); ++code) {
      values[type][code] = decode_byte(static_cast<DType>(type), code);
    }
  }
  return values;
}();

}  // namespace

float FloatFormat::decode(uint32_t code) const {
  const bool negative = code & sign_bit();
  const uint32_t magnitude = code & (sign_bit() - 1);
  float value;
  if (magnitude > largest_code()) {
    value = specials == Specials::kIeee && magnitude == largest_code() + 1 ? INFINITY : NAN;
  } else if (specials == Specials::kUnsignedZero && negative && magnitude == 0) {
    value = NAN;
  } else {
    const int exponent = std::max<int>(magnitude >> mantissa_bits, 1);
    const uint32_t significand = magnitude - ((exponent - 1) << mantissa_bits);
    value = std::ldexp(static_cast<float>(significand), exponent - bias - mantissa_bits);
  }
  return negative ? -value : value;
}

const float* byte_float_values(DType dtype) {
  return is_byte_float(dtype) ? kByteValues[static_cast<int>(dtype)].data() : nullptr;
}

uint8_t encode_e8m0(double value, bool saturate, RoundMode mode) {
  if (std::isnan(value)) {
    return kE8M0Nan;
  }
  const double magnitude = std::clamp(std::fabs(value), 0x1p-127, 0x1p127);
  if (magnitude != std::fabs(value) && !saturate) {
    return kE8M0Nan;
  }
  int exponent;
  const double significand = 2 * std::frexp(magnitude, &exponent);
  const bool up =
      mode == RoundMode::kUp ? significand > 1 : mode == RoundMode::kNearest && significand >= 1.5;
  return exponent - 1 + up + kE8M0Bias;
}

}  // namespace epkit
