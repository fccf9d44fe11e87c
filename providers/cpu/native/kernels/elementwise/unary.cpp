// Functions of one element, other than those that Activate has.
#include <optional>

#include "kernels/elementwise/mapping.h"
#include "simd/table.h"

namespace epkit {
namespace {

using simd::Elementary;

struct RealFunction {
  const char* name;
  double (*scalar)(double);
  std::optional<Elementary> vector = {};  // For floats.
};

double softplus(double x) {
  return greater_of(x, 0.0) + std::log1p(std::exp(-std::fabs(x)));
}

double mish(double x) {
  return x * std::tanh(softplus(x));
}

constexpr RealFunction kRealFunctions[] = {
    {"Sin", ::sin, Elementary::kSin},
    {"Cos", ::cos, Elementary::kCos},
    {"Atan", ::atan, Elementary::kAtan},
    {"Log", ::log, Elementary::kLog},
    {"Softplus", softplus, Elementary::kSoftplus},
    {"Mish", mish, Elementary::kMish},
    {"Floor", ::floor, Elementary::kFloor},
    {"Ceil", ::ceil, Elementary::kCeil},
    {"Round", ::nearbyint, Elementary::kRound},
    {"Tan", ::tan},
    {"Asin", ::asin},
    {"Acos", ::acos},
    {"Sinh", ::sinh},
    {"Cosh", ::cosh},
    {"Asinh", ::asinh},
    {"Acosh", ::acosh},
    {"Atanh", ::atanh},
    {"Expm1", ::expm1},
    {"Log1p", ::log1p},
};

template <class Function>
void map_reals(Call& call, double work, Function function) {
  const DType dtype = call.input(0).dtype();
  dispatch(Floats{}, dtype, [&]<class T>() { map_elements<T>(call, dtype, work, function); });
}

template <class Function>
void map_numbers(Call& call, Function function) {
  const DType dtype = call.input(0).dtype();
  dispatch(Numbers{}, dtype,
           [&]<class T>() { map_elements<T>(call, dtype, kLightWork, function); });
}

class MapReals final : public Kernel {
 public:
  explicit MapReals(const Setup& setup)
      : function_(*std::ranges::find(kRealFunctions, setup.kernel(), &RealFunction::name)) {}

  void run(Call& call) const override {
    if (!function_.vector || call.input(0).dtype() != DType::kFloat) {
      return map_reals(call, kLibraryCallWork, function_.scalar);
    }
    map_rows(call, DType::kFloat, kVectorFunctionWork, [&](const void* x, void* y, int64_t count) {
      simd::table().elementary(*function_.vector, static_cast<const float*>(x),
                               static_cast<float*>(y), count);
    });
  }

 private:
  RealFunction function_;
};

// Elu and its kin: slope * x above zero, and depth * (e^(rate * x) - 1) below.
class ExponentialUnit final : public Kernel {
 public:
  explicit ExponentialUnit(const Setup& setup)
      : slope_(setup.real("slope")), depth_(setup.real("depth")), rate_(setup.real("rate")) {}

  void run(Call& call) const override {
    if (call.input(0).dtype() != DType::kFloat || !(rate_ > 0)) {
      return map_reals(call, kLibraryCallWork, [this](double x) {
        return x < 0 ? depth_ * std::expm1(rate_ * x) : slope_ * x;
      });
    }
    const simd::ExponentialUnit unit{static_cast<float>(slope_), static_cast<float>(depth_),
                                     static_cast<float>(rate_)};
    map_rows(call, DType::kFloat, kVectorFunctionWork, [&](const void* x, void* y, int64_t count) {
      simd::table().exponential_unit(unit, static_cast<const float*>(x), static_cast<float*>(y),
                                     count);
    });
  }

 private:
  double slope_, depth_, rate_;
};

void reciprocal(Call& call) {
  map_reals(call, kLightWork, [](auto x) { return 1 / x; });
}

void softsign(Call& call) {
  map_reals(call, kLightWork, [](auto x) { return x / (1 + absolute(x)); });
}

void absolute_value(Call& call) {
  map_numbers(call, [](auto x) { return absolute(x); });
}

void negate(Call& call) {
  map_numbers(call, [](auto x) { return -x; });
}

void sign(Call& call) {
  map_numbers(call, []<class T>(T x) { return x > 0 ? T{1} : x == 0 || x != x ? x : T(-1); });
}

void logical_not(Call& call) {
  const DType dtype = call.input(0).dtype();
  require(dtype == DType::kBool, "expected elements of type bool, got ", dtype);
  map_elements<Truth>(call, dtype, kLightWork, [](Truth x) { return x == 0; });
}

void bitwise_not(Call& call) {
  const DType dtype = call.input(0).dtype();
  dispatch(Unsigned{}, without_sign(dtype),
           [&]<class T>() { map_elements<T>(call, dtype, kLightWork, [](T x) { return ~x; }); });
}

template <class Test>
void test_reals(Call& call, Test test) {
  dispatch(Floats{}, call.input(0).dtype(),
           [&]<class T>() { map_elements<T, Truth>(call, DType::kBool, kLightWork, test); });
}

void is_nan(Call& call) {
  test_reals(call, [](auto x) { return x != x; });
}

class IsInf final : public Kernel {
 public:
  explicit IsInf(const Setup& setup)
      : positive_(setup.flag("detect_positive")), negative_(setup.flag("detect_negative")) {}

  void run(Call& call) const override {
    // Nothing equals NaN.
    const float high = positive_ ? INFINITY : NAN;
    const float low = negative_ ? -INFINITY : NAN;
    test_reals(call, [=](auto x) { return (x == high) | (x == low); });
  }

 private:
  bool positive_, negative_;
};

[[maybe_unused]] const bool registered_real_functions =
    std::ranges::all_of(kRealFunctions, [](const RealFunction& function) {
      return register_kernel(construct_kernel<MapReals>, {function.name});
    });
EPKIT_KERNEL(ExponentialUnit, "ExponentialUnit");
EPKIT_FUNCTION(reciprocal, "Reciprocal");
EPKIT_FUNCTION(softsign, "Softsign");
EPKIT_FUNCTION(absolute_value, "Abs");
EPKIT_FUNCTION(negate, "Neg");
EPKIT_FUNCTION(sign, "Sign");
EPKIT_FUNCTION(logical_not, "Not");
EPKIT_FUNCTION(bitwise_not, "BitwiseNot");
EPKIT_FUNCTION(is_nan, "IsNaN");
EPKIT_KERNEL(IsInf, "IsInf");

}  // namespace
}  // namespace epkit
