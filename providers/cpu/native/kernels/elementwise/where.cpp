#include "kernels/elementwise/mapping.h"
#include "kernels/primitives/walk.h"

namespace epkit {
namespace {

// Each operand's step is 1, or 0 to repeat one element.
template <class T>
void select_row(const Truth* condition, int64_t condition_step, const T* a, int64_t a_step,
                const T* b, int64_t b_step, T* y, int64_t count) {
  if (!condition_step) {
    const T* chosen = *condition ? a : b;
    if (!(*condition ? a_step : b_step)) {
      std::fill_n(y, count, *chosen);
    } else if (chosen != y) {
      std::copy_n(chosen, count, y);
    }
    return;
  }
  const auto loop = [=](auto if_true, auto if_false) {
    EPKIT_INDEPENDENT
    for (int64_t i = 0; i < count; ++i) {
      const T first = if_true(i);
      const T second = if_false(i);
      if constexpr (std::is_integral_v<T>) {
        y[i] = second ^ ((first ^ second) & -static_cast<T>(condition[i] != 0));  // No branch.
      } else {
        y[i] = condition[i] ? first : second;
      }
    }
  };
  const auto walking = [](const T* x) { return [x](int64_t i) { return x[i]; }; };
  const auto repeated = [](const T* x) { return [value = *x](int64_t) { return value; }; };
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

void where(Call& call) {
  const Tensor& condition = call.input(0);
  const Tensor& a = call.input(1);
  const Tensor& b = call.input(2);
  require(a.dtype() == b.dtype(), "the element types ", a.dtype(), " and ", b.dtype(), " differ");
  const Truth* conditions = truths(condition);
  const Shape shape = broadcast(condition.shape(), broadcast(a.shape(), b.shape()));
  const Tensor& y = call.output_reusing(0, a.dtype(), shape, {1, 2});
  const Walk<4> walk(
      shape, {broadcast_strides(condition.shape(), shape), broadcast_strides(a.shape(), shape),
              broadcast_strides(b.shape(), shape), shape.strides()});
  dispatch_by_size(a.dtype(), [&]<class T>() {
    walk.visit(call.run, 2 * kLightWork, [&](const auto& at, int64_t length) {
      select_row(conditions + at[0], walk.step(0), a.raw<T>() + at[1], walk.step(1),
                 b.raw<T>() + at[2], walk.step(2), y.raw<T>() + at[3], length);
    });
  });
}

EPKIT_FUNCTION(where, "Where");

}  // namespace
}  // namespace epkit
