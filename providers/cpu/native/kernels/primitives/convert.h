// Conversion between any two element types, by the rules of ONNX's Cast.
#pragma once

#include <bit>

#include "kernels/primitives/narrow_types.h"
#include "runtime/run.h"

namespace epkit {

// These matter only when the target is an 8-bit float.
struct Rounding {
  bool saturate = true;
  RoundMode mode = RoundMode::kUp;
  // Before opset 24, the FNUZ types took infinity to NaN even when they saturated.
  bool infinity_is_nan = false;
};

inline uint32_t to_bfloat16(float value) {
  constexpr uint32_t kQuiet = 0x0040'0000;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (value != value ? bits | kQuiet : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Fills `target`, which has as many elements as `source`. It may be the same memory if the elements
// are of one size.
void convert(Run& run, const Tensor& source, const Tensor& target, const Rounding& rounding = {});

// Like `convert`, into a temporary; or `source` itself, if it has that type.
Tensor converted(Run& run, const Tensor& source, DType dtype);

// `source` itself if its type is one of Numbers, or else a copy in the smallest of those that holds
// its values exactly. Bools become 0 and 1.
Tensor as_numbers(Run& run, const Tensor& source);

}  // namespace epkit
