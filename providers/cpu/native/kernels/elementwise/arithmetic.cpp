// Arithmetic on two tensors that broadcast. Integers wrap around.
#include "kernels/elementwise/mapping.h"
#include "simd/table.h"

namespace epkit {
namespace {

using simd::Arithmetic;

constexpr double kDivisionWork = 4;

void float_arithmetic(Call& call, Arithmetic operation) {
  const auto arithmetic = simd::table().arithmetic;
  zip_rows(call, DType::kFloat, kLightWork,
           [=](const void* a, int64_t a_step, const void* b, int64_t b_step, void* y, int64_t n) {
             arithmetic(operation, static_cast<const float*>(a), a_step,
                        static_cast<const float*>(b), b_step, static_cast<float*>(y), n);
           });
}

template <class Function>
void wrapping_arithmetic(Call& call, Arithmetic operation, Function function) {
  const DType dtype = call.input(0).dtype();
  if (dtype == DType::kFloat) {
    return float_arithmetic(call, operation);
  }
  dispatch(Unsigned::With<double>{}, without_sign(dtype),
           [&]<class T>() { zip_elements<T>(call, kLightWork, function); });
}

void add(Call& call) {
  wrapping_arithmetic(call, Arithmetic::kAdd, [](auto a, auto b) { return a + b; });
}

void subtract(Call& call) {
  wrapping_arithmetic(call, Arithmetic::kSub, [](auto a, auto b) { return a - b; });
}

void multiply(Call& call) {
  wrapping_arithmetic(call, Arithmetic::kMul, [](auto a, auto b) { return a * b; });
}

template <class T>
void check_divisors(const Call& call) {
  if (std::is_integral_v<T> && !call.input(0).empty()) {
    const std::span<T> divisors = call.input(1).span<T>();
    require(std::ranges::find(divisors, 0) == divisors.end(), "an integer is divided by zero");
  }
}

// Whether the divisor is -1: dividing the lowest integer by that would trap.
template <class T>
bool is_minus_one(T divisor) {
  return std::is_signed_v<T> && divisor == static_cast<T>(-1);
}

void divide(Call& call) {
  const DType dtype = call.input(0).dtype();
  if (dtype == DType::kFloat) {
    return float_arithmetic(call, Arithmetic::kDiv);
  }
  dispatch(Integers::With<double>{}, dtype, [&]<class T>() {
    check_divisors<T>(call);
    zip_elements<T>(call, kDivisionWork, [](T a, T b) { return is_minus_one(b) ? -a : a / b; });
  });
}

// Has the sign of `a` if the quotient is truncated, and else that of `b`.
template <class T>
T remainder_of(T a, T b, bool truncates) {
  T rest;
  if constexpr (std::is_floating_point_v<T>) {
    rest = std::fmod(a, b);
    if (rest == 0 && !truncates) {
      return std::copysign(T{0}, b);
    }
  } else {
    rest = is_minus_one(b) ? 0 : a % b;
  }
  return truncates || rest == 0 || (rest > 0) == (b > 0) ? rest : rest + b;
}

class Mod final : public Kernel {
 public:
  explicit Mod(const Setup& setup) : truncates_(setup.flag("fmod")) {}

  void run(Call& call) const override {
    dispatch(Numbers{}, call.input(0).dtype(), [&]<class T>() {
      check_divisors<T>(call);
      zip_elements<T>(call, kDivisionWork,
                      [this](T a, T b) { return remainder_of(a, b, truncates_); });
    });
  }

 private:
  bool truncates_;
};

void maximum(Call& call) {
  dispatch(Numbers{}, call.input(0).dtype(), [&]<class T>() {
    zip_elements<T>(call, kLightWork, [](T a, T b) { return greater_of(a, b); });
  });
}

void minimum(Call& call) {
  dispatch(Numbers{}, call.input(0).dtype(), [&]<class T>() {
    zip_elements<T>(call, kLightWork, [](T a, T b) { return lesser_of(a, b); });
  });
}

void parametric_relu(Call& call) {
  const Tensor& x = call.input(0);
  const Shape& slopes = call.input(1).shape();
  require(broadcast(x.shape(), slopes) == x.shape(), "slopes of shape ", slopes,
          " do not broadcast to ", x.shape());
  dispatch(Floats::With<int32_t, int64_t, uint32_t, uint64_t>{}, x.dtype(), [&]<class T>() {
    zip_elements<T>(call, kLightWork,
                    [](T value, T slope) { return value * (value > 0 ? 1 : slope); });
  });
}

EPKIT_FUNCTION(add, "Add");
EPKIT_FUNCTION(subtract, "Sub");
EPKIT_FUNCTION(multiply, "Mul");
EPKIT_FUNCTION(divide, "Div");
EPKIT_KERNEL(Mod, "Mod");
EPKIT_FUNCTION(maximum, "Max");
EPKIT_FUNCTION(minimum, "Min");
EPKIT_FUNCTION(parametric_relu, "PRelu");

}  // namespace
}  // namespace epkit
