// Comparisons, and conversions between types.

#include <algorithm>
#include <cmath>

#include "decoder.h"

namespace stand_in {
namespace {

using Bits = uint64_t;

// A double holds every value of every floating-point type.
double read_float(Type type, Bits raw) {
  if (type.bits == 16) return from_bits<_Float16>(raw);
  return type.bits == 32 ? from_bits<float>(raw) : from_bits<double>(raw);
}

template <typename Number>
Bits write_float(Type type, Number value) {
  if (type.bits == 16) return to_bits(static_cast<_Float16>(value));
  return type.bits == 32 ? to_bits(static_cast<float>(value)) : to_bits(static_cast<double>(value));
}

// To the nearest, and to the even one in a tie.
Bits to_bfloat16(uint32_t single) {
  if (std::isnan(from_bits<float>(single))) return 0x7fff;
  return (single + 0x7fff + (single >> 16 & 1)) >> 16;
}

// How two numbers can stand to each other. A comparison is the set of those for which it holds.
enum Order : unsigned { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

template <typename Number>
Order order_of(Number a, Number b) {
  if (a < b) return kLess;
  if (a > b) return kGreater;
  return a == b ? kEqual : kUnordered;
}

Order order_of(Type type, Bits a, Bits b) {
  if (type.is_float()) return order_of(read_float(type, a), read_float(type, b));
  if (type.is_signed()) return order_of<int64_t>(type.extend(a), type.extend(b));
  return order_of(type.extend(a), type.extend(b));
}

unsigned take_comparison(Decoder& decoder) {
  static const std::map<std::string, unsigned> kOrdered = {
      {"eq", kEqual},         {"ne", kLess | kGreater}, {"lt", kLess},
      {"le", kLess | kEqual}, {"gt", kGreater},         {"ge", kGreater | kEqual}};
  for (const auto& [name, orders] : kOrdered) {
    if (decoder.take(name)) return orders;
    if (decoder.take(name + "u")) return orders | kUnordered;
  }
  if (decoder.take("nan")) return kUnordered;
  decoder.expect(decoder.take("num"));
  return kLess | kEqual | kGreater;
}

using Round = double (*)(double);

Round take_integer_rounding(Decoder& decoder) {
  if (decoder.take("rni")) return std::nearbyint;
  if (decoder.take("rzi")) return std::trunc;
  if (decoder.take("rmi")) return std::floor;
  if (decoder.take("rpi")) return std::ceil;
  return [](double x) { return x; };
}

// Saturates. A NaN becomes zero, or the sign bit where either type has 64 bits.
Bits float_to_integer(Type target, Type source, double value) {
  const Bits top_bit = Bits{1} << (target.bits - 1);
  if (std::isnan(value)) return target.bits == 64 || source.bits == 64 ? top_bit : 0;
  const double limit = std::ldexp(1.0, target.bits - target.is_signed());
  if (value >= limit) return target.is_signed() ? top_bit - 1 : target.extend(~Bits{0});
  if (target.is_signed()) return static_cast<int64_t>(std::max(value, -limit));
  return static_cast<Bits>(std::max(value, 0.0));
}

Action from_float(Decoder& decoder, Type target, Type source) {
  const Round round = take_integer_rounding(decoder);
  const bool saturates = decoder.take("sat");
  return decoder.lanewise<1>([=](Bits raw) {
    const double value = round(read_float(source, raw));
    if (!target.is_float()) return float_to_integer(target, source, value);
    return write_float(target, saturates ? std::fmin(std::fmax(value, 0.0), 1.0) : value);
  });
}

Action from_integer(Decoder& decoder, Type target, Type source) {
  return decoder.lanewise<1>([=](Bits raw) {
    const Bits value = source.extend(raw);
    if (!target.is_float()) return target.extend(value);
    return source.is_signed() ? write_float<int64_t>(target, value) : write_float(target, value);
  });
}

}  // namespace

Action decode_comparison(Decoder& decoder) {
  if (decoder.opcode() == "selp") {
    decoder.take_type();
    return decoder.lanewise<3>([](Bits a, Bits b, Bits first) { return first & 1 ? a : b; });
  }
  if (decoder.opcode() != "setp") return nullptr;
  const Type type = decoder.take_type();
  const unsigned orders = take_comparison(decoder);
  return decoder.lanewise<2>([=](Bits a, Bits b) { return (order_of(type, a, b) & orders) != 0; });
}

Action decode_conversion(Decoder& decoder) {
  if (decoder.opcode() != "cvt") return nullptr;
  if (decoder.take("f16x2")) {
    decoder.expect(decoder.take("rn") && decoder.take("f32"));
    return decoder.lanewise<2>([half = Type{'f', 16}](Bits high, Bits low) {
      return write_float(half, from_bits<float>(high)) << 16 |
             write_float(half, from_bits<float>(low));
    });
  }
  if (const std::string_view type = decoder.take_one({"bf16", "bf16x2"}); !type.empty()) {
    decoder.expect(decoder.take("rn") && decoder.take("f32"));
    if (type == "bf16") return decoder.lanewise<1>(to_bfloat16);
    return decoder.lanewise<2>(
        [](Bits high, Bits low) { return to_bfloat16(high) << 16 | to_bfloat16(low); });
  }
  const int rounding = take_rounding(decoder);
  const Type target = decoder.take_type();
  const Type source = decoder.take_type();
  const auto convert = source.is_float() ? from_float : from_integer;
  return with_rounding(rounding, convert(decoder, target, source));
}

}  // namespace stand_in
