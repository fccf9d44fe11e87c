// The precision of a kernel's products.
#pragma once

#include "runtime/setup.h"
#include "simd/bfloat16_table.h"

namespace epkit {

// A shallower product gains nothing from bfloat16, and is often one of coordinates or positions.
constexpr int64_t kMinBfloat16Depth = 32;

struct Precision {
  bool rounds_weights = false;                 // Constant weights are stored as bfloat16.
  const simd::Bfloat16Table* loops = nullptr;  // If not null, both operands are rounded.

  // For a product that sums this many terms.
  Precision at_depth(int64_t depth) const {
    return depth < kMinBfloat16Depth ? Precision{} : *this;
  }
};

// From the optional attribute `bfloat16`, which names a method.
Precision precision_of(const Setup& setup);

}  // namespace epkit
