#include "kernels/elementwise/mapping.h"
#include "kernels/primitives/convert.h"

namespace epkit {
namespace {

bool is_real(DType dtype) {
  return dtype == DType::kFloat || dtype == DType::kDouble || float_format(dtype);
}

// Wraps around. A negative exponent gives the fraction rounded towards zero.
int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0) {
    return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  }
  int64_t result = 1;
  for (; exponent > 0; exponent >>= 1, base *= base) {
    result *= exponent & 1 ? base : 1;
  }
  return result;
}

// The powers that need no logarithm. False if `exponent` is not among them.
bool raise_floats_cheaply(Call& call, double exponent) {
  const auto apply = [&](auto function) {
    map_elements<float>(call, DType::kFloat, kLightWork, function);
    return true;
  };
  // Unlike a square root, the power drops the sign of zero and of infinity.
  const auto root = [](float x) { return std::sqrt(x == -INFINITY ? INFINITY : x + 0.0f); };
  if (exponent == 1) {
    return apply([](float x) { return x; });
  } else if (exponent == 2) {
    return apply([](float x) { return x * x; });
  } else if (exponent == 3) {
    return apply([](float x) { return x * x * x; });
  } else if (exponent == 4) {
    return apply([](float x) { return (x * x) * (x * x); });
  } else if (exponent == -1) {
    return apply([](float x) { return 1 / x; });
  } else if (exponent == 0.5) {
    return apply(root);
  } else if (exponent == -0.5) {
    return apply([=](float x) { return 1 / root(x); });
  }
  return false;
}

// In a type that is wide enough for the base and the exponent both.
template <class Wide, class Function>
void raise_as(Call& call, Function function) {
  const Tensor base = converted(call.run, call.input(0), dtype_of<Wide>);
  const Tensor exponent = converted(call.run, call.input(1), dtype_of<Wide>);
  const Shape shape = broadcast(base.shape(), exponent.shape());
  const Tensor& y = call.output(0, call.input(0).dtype(), shape);
  const Tensor powers = y.dtype() == base.dtype() ? y : call.run.temporary(base.dtype(), shape);
  zip_rows(call.run, base, exponent, powers, kLibraryCallWork, binary_row<Wide>(function));
  convert(call.run, powers, y);
}

void power(Call& call) {
  const Tensor& base = call.input(0);
  const Tensor& exponent = call.input(1);
  if (base.dtype() == DType::kFloat && exponent.count() == 1 && exponent.rank() <= base.rank() &&
      raise_floats_cheaply(call, converted(call.run, exponent, DType::kDouble).to_real())) {
    return;
  }
  if (base.dtype() == DType::kFloat && exponent.dtype() == DType::kFloat) {
    raise_as<float>(call, [](float a, float b) { return std::pow(a, b); });
  } else if (is_real(base.dtype()) || is_real(exponent.dtype())) {
    raise_as<double>(call, [](double a, double b) { return std::pow(a, b); });
  } else {
    raise_as<int64_t>(call, integer_power);
  }
}

EPKIT_FUNCTION(power, "Pow");

}  // namespace
}  // namespace epkit
