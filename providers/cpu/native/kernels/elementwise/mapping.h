// The loops around elementwise operations. Only the innermost is compiled once per operation.
#pragma once

#include "kernels/primitives/scalar.h"
#include "runtime/kernel.h"

namespace epkit {

// The work of one element, as Run::parallel_ranges counts it.
constexpr double kLightWork = 0.25;
constexpr double kVectorFunctionWork = 1;
constexpr double kLibraryCallWork = 16;

// Wrapping arithmetic and bit operations do not depend on the sign.
using Unsigned = Types<uint8_t, uint16_t, uint32_t, uint64_t>;
DType without_sign(DType dtype);

// Output 0 from input 0, a run of elements at a time.
using UnaryRow = FunctionRef<void(const void* x, void* y, int64_t count)>;
void map_rows(Call& call, DType result, double work, UnaryRow row);

// With the result stored as Y, and declared to be of type `result`.
template <class X, class Y = X, class Function>
void map_elements(Call& call, DType result, double work, Function function) {
  map_rows(call, result, work, [function](const void* source, void* target, int64_t count) {
    const Function local = function;  // So that stores cannot alias its parameters.
    const X* x = static_cast<const X*>(source);
    Y* y = static_cast<Y*>(target);
    EPKIT_INDEPENDENT
    for (int64_t i = 0; i < count; ++i) {
      y[i] = static_cast<Y>(local(x[i]));
    }
  });
}

// A step is 1, or 0 to repeat one element.
using BinaryRow = FunctionRef<void(const void* a, int64_t a_step, const void* b, int64_t b_step,
                                   void* y, int64_t count)>;

// Fills `y`, whose shape is the broadcast of the other two.
void zip_rows(Run& run, const Tensor& a, const Tensor& b, const Tensor& y, double work,
              BinaryRow row);

// Output 0 from inputs 0 and 1, which must be of one type.
void zip_rows(Call& call, DType result, double work, BinaryRow row);

template <class T, class Y = T, class Function>
auto binary_row(Function function) {
  return [function](const void* left, int64_t a_step, const void* right, int64_t b_step,
                    void* target, int64_t count) {
    const T* a = static_cast<const T*>(left);
    const T* b = static_cast<const T*>(right);
    Y* y = static_cast<Y*>(target);
    const auto loop = [=](auto first, auto second) {
      EPKIT_INDEPENDENT
      for (int64_t i = 0; i < count; ++i) {
        y[i] = static_cast<Y>(function(first(i), second(i)));
      }
    };
    // Loops that can be vectorised, for the types that large tensors have.
    if constexpr (sizeof(T) == sizeof(float) || std::is_same_v<T, Truth>) {
      const auto walking = [](const T* x) { return [x](int64_t i) { return x[i]; }; };
      const auto repeated = [](const T* x) { return [value = *x](int64_t) { return value; }; };
      if (a_step && b_step) {
        return loop(walking(a), walking(b));
      }
      if (a_step) {
        return loop(walking(a), repeated(b));
      }
    }
    loop([=](int64_t i) { return a[i * a_step]; }, [=](int64_t i) { return b[i * b_step]; });
  };
}

// Output 0, of the inputs' type, which is or is stored as T.
template <class T, class Function>
void zip_elements(Call& call, double work, Function function) {
  zip_rows(call, call.input(0).dtype(), work, binary_row<T>(function));
}

}  // namespace epkit
