// Arithmetic on integers, and logic on bits and predicates. All of it is done in 64 bits.

#include <algorithm>

#include "decoder.h"

namespace stand_in {
namespace {

using Bits = uint64_t;

// Holds every value of every integer type.
__int128 value_of(Type type, Bits raw) {
  const Bits extended = type.extend(raw);
  return type.is_signed() ? __int128{static_cast<int64_t>(extended)} : __int128{extended};
}

Bits low_bits(Bits count) {
  return count >= 64 ? ~Bits{0} : (Bits{1} << count) - 1;
}

Action multiplication(Decoder& decoder, Type type) {
  const std::string_view part = decoder.take_one({"lo", "hi", "wide"});
  decoder.expect(!part.empty());
  const auto product = [type, is_high = part == "hi"](Bits a, Bits b) -> Bits {
    if (!is_high) return type.extend(a) * type.extend(b);
    return static_cast<unsigned __int128>(value_of(type, a)) * value_of(type, b) >> type.bits;
  };
  if (decoder.opcode() == "mul") return decoder.lanewise<2>(product);
  return decoder.lanewise<3>([product](Bits a, Bits b, Bits c) { return product(a, b) + c; });
}

// Dividing by zero gives an unspecified value on a GPU, and no fault.
Action division(Decoder& decoder, Type type) {
  return decoder.lanewise<2>([type, is_quotient = decoder.opcode() == "div"](Bits a, Bits b) {
    const __int128 dividend = value_of(type, a);
    const __int128 divisor = value_of(type, b);
    if (divisor == 0) return ~Bits{0};
    return static_cast<Bits>(is_quotient ? dividend / divisor : dividend % divisor);
  });
}

Action arithmetic(Decoder& decoder, Type type) {
  const std::string& opcode = decoder.opcode();
  if (opcode == "add") return decoder.lanewise<2>(std::plus<Bits>());
  if (opcode == "sub") return decoder.lanewise<2>(std::minus<Bits>());
  if (opcode == "neg") return decoder.lanewise<1>(std::negate<Bits>());
  if (opcode == "mul" || opcode == "mad") return multiplication(decoder, type);
  if (opcode == "div" || opcode == "rem") return division(decoder, type);
  if (opcode == "abs") {
    return decoder.lanewise<1>([type](Bits a) { return value_of(type, a) < 0 ? -a : a; });
  }
  if (opcode == "min" || opcode == "max") {
    return decoder.lanewise<2>([type, is_min = opcode == "min"](Bits a, Bits b) {
      return (value_of(type, a) < value_of(type, b)) == is_min ? a : b;
    });
  }
  return nullptr;
}

Action shift(Decoder& decoder, Type type) {
  const std::string& opcode = decoder.opcode();
  if (opcode == "shl") {
    return decoder.lanewise<2>([](Bits a, uint32_t count) { return count < 64 ? a << count : 0; });
  }
  if (opcode == "shr") {
    return decoder.lanewise<2>([type](Bits a, uint32_t count) -> Bits {
      return value_of(type, a) >> std::min(count, 64u);
    });
  }
  if (opcode != "shf") return nullptr;
  const bool is_left = decoder.take_one({"l", "r"}) == "l";
  const bool wraps = decoder.take_one({"wrap", "clamp"}) == "wrap";
  return decoder.lanewise<3>([is_left, wraps](uint32_t low, Bits high, uint32_t count) {
    count = wraps ? count % 32 : std::min(count, 32u);
    const Bits both = high << 32 | low;
    return is_left ? both << count >> 32 : both >> count;
  });
}

// Each of the selector's four nibbles picks a byte, or with its top bit that byte's sign.
Bits permute_bytes(uint32_t low, Bits high, Bits selector) {
  const Bits both = high << 32 | low;
  Bits result = 0;
  for (int index = 0; index < 4; ++index, selector >>= 4) {
    uint8_t byte = both >> (8 * (selector & 7));
    if (selector & 8) byte = byte & 0x80 ? 0xff : 0;
    result |= Bits{byte} << (8 * index);
  }
  return result;
}

Action bit_field(Decoder& decoder, Type type) {
  const std::string& opcode = decoder.opcode();
  if (opcode == "prmt") return decoder.lanewise<3>(permute_bytes);
  if (opcode == "bfe") {
    return decoder.lanewise<3>([type](Bits a, uint8_t start, uint8_t length) -> Bits {
      if (length == 0) return 0;
      const Type field{type.kind, std::min<int>(length, 64)};
      return field.extend(value_of(type, a) >> std::min<int>(start, 64));
    });
  }
  if (opcode == "bfi") {
    return decoder.lanewise<4>([](Bits field, Bits into, uint8_t start, uint8_t length) {
      if (start >= 64) return into;
      const Bits mask = low_bits(length) << start;
      return (into & ~mask) | (field << start & mask);
    });
  }
  return nullptr;
}

Action bit_count(Decoder& decoder, Type type) {
  const std::string& opcode = decoder.opcode();
  const auto width = [type](Bits a) -> Bits { return std::bit_width(a & low_bits(type.bits)); };
  if (opcode == "popc") {
    return decoder.lanewise<1>([type](Bits a) { return std::popcount(type.extend(a)); });
  }
  if (opcode == "clz") return decoder.lanewise<1>([=](Bits a) { return type.bits - width(a); });
  if (opcode == "bfind" && !type.is_signed()) {
    return decoder.lanewise<1>([=, as_shift = decoder.take("shiftamt")](Bits a) {
      return as_shift && width(a) > 0 ? type.bits - width(a) : width(a) - 1;
    });
  }
  if (opcode != "brev") return nullptr;
  return decoder.lanewise<1>([type](Bits a) {
    Bits reversed = 0;
    for (int bit = 0; bit < type.bits; ++bit) {
      reversed = reversed << 1 | (a >> bit & 1);
    }
    return reversed;
  });
}

Action logic(Decoder& decoder, Type) {
  const std::string& opcode = decoder.opcode();
  if (opcode == "and") return decoder.lanewise<2>(std::bit_and<Bits>());
  if (opcode == "or") return decoder.lanewise<2>(std::bit_or<Bits>());
  if (opcode == "xor") return decoder.lanewise<2>(std::bit_xor<Bits>());
  if (opcode == "not") return decoder.lanewise<1>(std::bit_not<Bits>());
  return nullptr;
}

}  // namespace

Action decode_integer(Decoder& decoder) {
  const Type type = decoder.take_type();
  for (const auto family : {arithmetic, logic, shift, bit_field, bit_count}) {
    if (Action action = family(decoder, type)) return action;
  }
  return nullptr;
}

}  // namespace stand_in
