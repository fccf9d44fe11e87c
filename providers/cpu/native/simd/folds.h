// Loops that reduce a row to one number.
#pragma once

#include "simd/rows.h"

namespace epkit::simd {
namespace {

// The largest of sign * x, or NaN if there is one.
EPKIT_INLINE float largest_of(const float* x, int64_t count, float sign) {
  Vec even = splat(-kInfinity);
  Vec odd = even;
  IntVec nans = {};
  int64_t at = 0;
  for (; at + 2 * kLanes <= count; at += 2 * kLanes) {
    const Vec first = sign * load(x + at);
    const Vec second = sign * load(x + at + kLanes);
    even = at_least(even, first);
    odd = at_least(odd, second);
    nans |= (first != first) | (second != second);
  }
  for_each_vector(count - at, [&](int64_t offset, int64_t lanes) {
    const Vec rest = sign * load(x + at + offset, lanes);
    even = at_least(even, first_lanes(lanes) ? rest : even);
    nans |= rest != rest;
  });
  // A lane of `nans` that is set has the bits of a NaN, so the sum is either that or zero.
  return max_of_lanes(at_least(even, odd)) - sum_of_lanes(from_bits(nans));
}

double fold(RowFold kind, const float* x, int64_t count) {
  const auto sum_of = [=](auto term) {
    return sum_terms(count, [=](int64_t at, int64_t lanes) { return term(load(x + at, lanes)); });
  };
  switch (kind) {
    case RowFold::kSum:
      return sum_of([](Vec v) { return v; });
    case RowFold::kSumOfMagnitudes:
      return sum_of([](Vec v) { return magnitude(v); });
    case RowFold::kSumOfSquares:
      return sum_of([](Vec v) { return v * v; });
    case RowFold::kMax:
      return largest_of(x, count, 1);
    default:
      return -largest_of(x, count, -1);
  }
}

}  // namespace
}  // namespace epkit::simd
