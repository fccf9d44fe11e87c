// Arithmetic on f32 and f64. The approximate instructions are as exact as the host's library.

#include <cfenv>
#include <cmath>

#include "decoder.h"

namespace stand_in {
namespace {

template <typename T>
class FloatDecoder {
 public:
  explicit FloatDecoder(Decoder& decoder)
      : decoder_(decoder), flushes_(decoder.take("ftz")), saturates_(decoder.take("sat")) {}

  Action decode() {
    const std::string& opcode = decoder_.opcode();
    if (opcode == "add") return apply<2>(std::plus<T>());
    if (opcode == "sub") return apply<2>(std::minus<T>());
    if (opcode == "mul") return apply<2>(std::multiplies<T>());
    if (opcode == "fma") return apply<3>([](T a, T b, T c) { return std::fma(a, b, c); });
    if (opcode == "neg") return apply<1>(std::negate<T>());
    if (opcode == "abs") return apply<1>([](T a) { return std::abs(a); });
    if (opcode == "copysign") return apply<2>([](T sign, T a) { return std::copysign(a, sign); });
    if (opcode == "min" || opcode == "max") return extreme(opcode == "min");

    decoder_.take_one({"approx", "full"});
    if (opcode == "div") return apply<2>(std::divides<T>());
    if (opcode == "rcp") return apply<1>([](T a) { return 1 / a; });
    if (opcode == "sqrt") return apply<1>([](T a) { return std::sqrt(a); });
    if (opcode == "rsqrt") return apply<1>([](T a) { return 1 / std::sqrt(a); });
    if (opcode == "ex2") return apply<1>([](T a) { return std::exp2(a); });
    if (opcode == "lg2") return apply<1>([](T a) { return std::log2(a); });
    if (opcode == "sin") return apply<1>([](T a) { return std::sin(a); });
    if (opcode == "cos") return apply<1>([](T a) { return std::cos(a); });
    if (opcode == "tanh") return apply<1>([](T a) { return std::tanh(a); });
    return nullptr;
  }

 private:
  static T flushed(T x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(T{0}, x) : x; }

  template <size_t kArity, typename Function>
  Action apply(Function function) {
    if (!flushes_ && !saturates_) {
      return decoder_.lanewise<kArity>(
          [function](auto... bits) { return to_bits<T>(function(from_bits<T>(bits)...)); });
    }
    return decoder_.lanewise<kArity>(
        [function, flushes = flushes_, saturates = saturates_](auto... bits) {
          const auto tidy = [flushes](T x) { return flushes ? flushed(x) : x; };
          const T result = tidy(function(tidy(from_bits<T>(bits))...));
          return to_bits<T>(saturates ? std::fmin(std::fmax(result, T{0}), T{1}) : result);
        });
  }

  Action extreme(bool is_min) {
    return apply<2>([is_min, keeps_nan = decoder_.take("NaN")](T a, T b) -> T {
      if (keeps_nan && std::isunordered(a, b)) return NAN;
      if (a == b) return std::signbit(a) == is_min ? a : b;
      return is_min ? std::fmin(a, b) : std::fmax(a, b);
    });
  }

  Decoder& decoder_;
  bool flushes_;
  bool saturates_;
};

}  // namespace

int take_rounding(Decoder& decoder) {
  const std::string_view mode = decoder.take_one({"rn", "rz", "rm", "rp"});
  if (mode == "rz") return FE_TOWARDZERO;
  if (mode == "rm") return FE_DOWNWARD;
  return mode == "rp" ? FE_UPWARD : FE_TONEAREST;
}

Action with_rounding(int mode, Action action) {
  if (mode == FE_TONEAREST || !action) return action;
  return [mode, action = std::move(action)](Warp& warp, Lanes lanes) {
    std::fesetround(mode);
    action(warp, lanes);
    std::fesetround(FE_TONEAREST);
  };
}

Action decode_float(Decoder& decoder) {
  const Type type = decoder.take_type();
  const int rounding = take_rounding(decoder);
  if (type.bits == 32) return with_rounding(rounding, FloatDecoder<float>(decoder).decode());
  if (type.bits == 64) return with_rounding(rounding, FloatDecoder<double>(decoder).decode());
  return nullptr;
}

}  // namespace stand_in
