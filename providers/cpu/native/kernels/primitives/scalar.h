// Operations on single numbers, with every case defined.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "runtime/value.h"

// Put this before a loop whose iterations are independent, though its output may be its input.
#if defined(__clang__)
#define EPKIT_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define EPKIT_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace epkit {

// How kernels read and write bool elements. A feed or a BitCast may hold any byte in one, which a
// C++ bool must not.
using Truth = uint8_t;

inline const Truth* truths(const Tensor& tensor) {
  return reinterpret_cast<const Truth*>(tensor.data<bool>());
}

inline bool is_true(const Tensor& condition) {
  require(condition.count() == 1, "a condition must be one value, not ", condition.shape());
  return *truths(condition) != 0;
}

// These two give NaN if either number is.
template <class T>
T greater_of(T a, T b) {
  return (b > a) | (b != b) ? b : a;
}

template <class T>
T lesser_of(T a, T b) {
  return (b < a) | (b != b) ? b : a;
}

template <class T>
constexpr T bottom_value() {
  using Limits = std::numeric_limits<T>;
  return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
}

template <class T>
constexpr T top_value() {
  using Limits = std::numeric_limits<T>;
  return Limits::has_infinity ? Limits::infinity() : Limits::max();
}

template <class T>
T absolute(T x) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::fabs(x);
  } else if constexpr (std::is_signed_v<T>) {
    return x < 0 ? -x : x;
  } else {
    return x;
  }
}

// Rounds towards zero and saturates. NaN gives zero.
template <class Integer, class Real>
Integer truncate_to(Real x) {
  using Limits = std::numeric_limits<Integer>;
  constexpr Real kPastMax = static_cast<Real>(Limits::max() / 2 + 1) * 2;
  constexpr Real kMin = static_cast<Real>(Limits::min());
  const auto whole = static_cast<Integer>((x >= kMin) & (x < kPastMax) ? x : 0);
  return x >= kPastMax ? Limits::max() : x < kMin ? Limits::min() : whole;
}

// Checks an index in [-size, size) and counts it from the front.
inline int64_t normalize_index(int64_t index, int64_t size) {
  if (index < -size || index >= size) [[unlikely]] {
    // Copies, so that the callers' loops can keep both in registers.
    fail("index ", int64_t{index}, " is out of range for size ", int64_t{size});
  }
  return index < 0 ? index + size : index;
}

}  // namespace epkit
