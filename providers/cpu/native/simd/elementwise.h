// Loops that map each element on its own.
#pragma once

#include "simd/functions.h"

namespace epkit::simd {
namespace {

void activate_rows(const Activation& activation, const float* x, float* y, int64_t rows,
                   int64_t columns, int64_t stride) {
  with_function(activation, [&](auto function) {
    for (int64_t row = 0; row < rows; ++row, x += stride, y += stride) {
      for_each_vector(columns, [&](int64_t at, int64_t lanes) {
        store(y + at, function(load(x + at, lanes)), lanes);
      });
    }
  });
}

inline void activate(const Activation& activation, const float* x, float* y, int64_t count) {
  activate_rows(activation, x, y, 1, count, 0);
}

// Clipping is cheap enough to do in registers. Any other activation takes a second pass over the
// results while they are still in the first-level cache.
struct Finish {
  explicit Finish(const Activation& activation)
      : clips(activation.kind == Activation::Kind::kClip),
        needs_pass(!clips && activation.kind != Activation::Kind::kNone),
        low(activation.alpha),
        high(activation.beta) {}

  bool clips, needs_pass;
  float low, high;
};

template <class Operation>
void combine(const float* a, int64_t a_step, const float* b, int64_t b_step, float* y,
             int64_t count, Operation operation) {
  const auto loop = [&](auto left, auto right) {
    for_each_vector(count, [&](int64_t at, int64_t lanes) {
      store(y + at, operation(left(at, lanes), right(at, lanes)), lanes);
    });
  };
  const auto walking = [](const float* x) {
    return [x](int64_t at, int64_t lanes) { return load(x + at, lanes); };
  };
  const auto repeated = [](const float* x) {
    return [value = splat(*x)](int64_t, int64_t) { return value; };
  };
  if (count <= 0) {
    return;
  }
  if (a_step && b_step) {
    loop(walking(a), walking(b));
  } else if (a_step) {
    loop(walking(a), repeated(b));
  } else if (b_step) {
    loop(repeated(a), walking(b));
  } else {
    loop(repeated(a), repeated(b));
  }
}

inline void arithmetic(Arithmetic operation, const float* a, int64_t a_step, const float* b,
                       int64_t b_step, float* y, int64_t count) {
  switch (operation) {
    case Arithmetic::kAdd:
      return combine(a, a_step, b, b_step, y, count, [](Vec l, Vec r) { return l + r; });
    case Arithmetic::kSub:
      return combine(a, a_step, b, b_step, y, count, [](Vec l, Vec r) { return l - r; });
    case Arithmetic::kMul:
      return combine(a, a_step, b, b_step, y, count, [](Vec l, Vec r) { return l * r; });
    case Arithmetic::kDiv:
      return combine(a, a_step, b, b_step, y, count, [](Vec l, Vec r) { return l / r; });
  }
}

inline void blend(float kept, float* y, float added, const float* x, int64_t count) {
  for_each_vector(count, [=](int64_t at, int64_t lanes) {
    store(y + at, kept * load(y + at, lanes) + added * load(x + at, lanes), lanes);
  });
}

}  // namespace
}  // namespace epkit::simd
