// Comparisons, and operations on truth values and on bits.
#include "kernels/elementwise/mapping.h"

namespace epkit {
namespace {

template <class Function>
void on_truths(Call& call, Function function) {
  const DType dtype = call.input(0).dtype();
  require(dtype == DType::kBool, "expected elements of type bool, got ", dtype);
  zip_elements<Truth>(call, kLightWork, [=](Truth a, Truth b) { return function(a != 0, b != 0); });
}

template <class Function>
void on_bits(Call& call, Function function) {
  dispatch(Unsigned{}, without_sign(call.input(0).dtype()),
           [&]<class T>() { zip_elements<T>(call, kLightWork, function); });
}

constexpr auto both = [](auto a, auto b) { return a & b; };
constexpr auto either = [](auto a, auto b) { return a | b; };
constexpr auto just_one = [](auto a, auto b) { return a ^ b; };
constexpr auto same = [](auto a, auto b) { return a == b; };
constexpr auto below = [](auto a, auto b) { return a < b; };
constexpr auto not_above = [](auto a, auto b) { return a <= b; };

template <const auto& function>
void logical(Call& call) {
  on_truths(call, function);
}

template <const auto& function>
void bitwise(Call& call) {
  on_bits(call, function);
}

void equal(Call& call) {
  const DType dtype = call.input(0).dtype();
  if (dtype == DType::kBool) {
    return on_truths(call, same);
  }
  dispatch(Unsigned::With<float, double, String>{}, without_sign(dtype), [&]<class T>() {
    zip_rows(call, DType::kBool, kLightWork, binary_row<T, Truth>(same));
  });
}

template <const auto& function, bool swapped>
void compare(Call& call) {
  dispatch(Numbers{}, call.input(0).dtype(), [&]<class T>() {
    const auto ordered = [](T a, T b) { return swapped ? function(b, a) : function(a, b); };
    zip_rows(call, DType::kBool, kLightWork, binary_row<T, Truth>(ordered));
  });
}

// A distance that is negative, or not less than the width, shifts every bit out.
template <class T>
T shifted(T x, T distance, bool left) {
  using Bits = std::make_unsigned_t<T>;
  constexpr Bits kWidth = 8 * sizeof(T);
  if (static_cast<Bits>(distance) >= kWidth) {
    return std::is_signed_v<T> && !left ? x >> (kWidth - 1) : 0;
  }
  return left ? static_cast<T>(static_cast<Bits>(x) << distance) : x >> distance;
}

class BitShift final : public Kernel {
 public:
  explicit BitShift(const Setup& setup)
      : left_(setup.choice<int>("direction", {"LEFT", "RIGHT"}) == 0) {}

  void run(Call& call) const override {
    dispatch(Integers{}, call.input(0).dtype(), [&]<class T>() {
      zip_elements<T>(call, 1, [this](T x, T distance) { return shifted(x, distance, left_); });
    });
  }

 private:
  bool left_;
};

constexpr auto less = compare<below, false>;
constexpr auto greater = compare<below, true>;
constexpr auto less_or_equal = compare<not_above, false>;
constexpr auto greater_or_equal = compare<not_above, true>;

EPKIT_FUNCTION(equal, "Equal");
EPKIT_FUNCTION(less, "Less");
EPKIT_FUNCTION(greater, "Greater");
EPKIT_FUNCTION(less_or_equal, "LessOrEqual");
EPKIT_FUNCTION(greater_or_equal, "GreaterOrEqual");
EPKIT_FUNCTION(logical<both>, "And");
EPKIT_FUNCTION(logical<either>, "Or");
EPKIT_FUNCTION(logical<just_one>, "Xor");
EPKIT_FUNCTION(bitwise<both>, "BitwiseAnd");
EPKIT_FUNCTION(bitwise<either>, "BitwiseOr");
EPKIT_FUNCTION(bitwise<just_one>, "BitwiseXor");
EPKIT_KERNEL(BitShift, "BitShift");

}  // namespace
}  // namespace epkit
