// Turns statements into instructions. An opcode or a modifier that nothing here knows is refused.

#pragma once

#include <cstring>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>

#include "../machine.h"

namespace stand_in {

// `globals` has the address of each of the module's variables in global memory.
Kernel decode(const ptx::Module& module, const ptx::Entry& entry,
              const std::map<std::string, uint64_t>& globals);

struct Type {
  char kind;  // One of b, s, u and f.
  int bits;

  bool is_float() const { return kind == 'f'; }
  bool is_signed() const { return kind == 's'; }
  size_t size() const { return bits / 8; }

  // The low bits of a register, extended to 64 with the sign or with zeros.
  uint64_t extend(uint64_t raw) const {
    const int unused = 64 - bits;
    return is_signed() ? static_cast<int64_t>(raw << unused) >> unused : raw << unused >> unused;
  }
};

template <typename T>
T from_bits(uint64_t bits) {
  T value;
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <typename T>
uint64_t to_bits(T value) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  return bits;
}

inline float from_bfloat16(uint64_t bits) {
  return from_bits<float>(bits << 16);
}

struct Address {
  Slot base;
  int64_t offset;

  uint64_t of(Warp& warp, int lane) const { return warp[base][lane] + offset; }
};

// Gives out the slots of one kernel.
class Slots {
 public:
  Slots(Kernel& kernel, std::map<std::string, uint64_t> addresses)
      : kernel_(kernel), addresses_(std::move(addresses)) {}
  Slot of(const std::string& name);

 private:
  Kernel& kernel_;
  std::map<std::string, uint64_t> addresses_;
  std::map<std::string, Slot> slots_;
};

// One statement, from which modifiers are taken as they are understood.
class Decoder {
 public:
  Decoder(const ptx::Statement& statement, Slots& slots)
      : statement_(statement), modifiers_(statement.modifiers), slots_(slots) {}

  const std::string& opcode() const { return statement_.opcode; }
  bool take(std::string_view modifier);
  // The one of `choices` that is there, or an empty string.
  std::string_view take_one(std::initializer_list<std::string_view> choices);
  Type take_type();
  bool has_float_type() const;
  void expect(bool understood) const;
  void expect_no_modifiers() const { expect(modifiers_.empty()); }

  size_t operand_count() const { return statement_.operands.size(); }
  Slot slot(size_t operand);
  std::vector<Slot> slots(size_t operand);
  Slot constant(uint64_t bits) { return slots_.of(std::to_string(bits)); }
  Address address(size_t operand) { return {slot(operand), statement_.operands[operand].offset}; }
  uint64_t number(size_t operand) const;

  // Makes the first operand, in each lane, a function of the bits of the next kArity.
  template <size_t kArity, typename Function>
  Action lanewise(Function function) {
    expect(operand_count() == kArity + 1);
    return lanewise(function, std::make_index_sequence<kArity>());
  }

 private:
  template <typename Function, size_t... kIndex>
  Action lanewise(Function function, std::index_sequence<kIndex...>) {
    const std::array sources{slot(kIndex + 1)...};
    return [function, sources, target = slot(0)](Warp& warp, Lanes lanes) {
      const std::array inputs{warp[sources[kIndex]].data()...};
      uint64_t* output = warp[target].data();
      each_lane(lanes, [&](int lane) { output[lane] = function(inputs[kIndex][lane]...); });
    };
  }

  const ptx::Statement& statement_;
  std::vector<std::string> modifiers_;
  Slots& slots_;
};

// Each gives no action for an opcode that is not of its family.
Action decode_integer(Decoder& decoder);
Action decode_float(Decoder& decoder);
Action decode_comparison(Decoder& decoder);
Action decode_conversion(Decoder& decoder);
Action decode_movement(Decoder& decoder);
Action decode_collective(Decoder& decoder, Slot& members);

// Takes a modifier such as `rz`, and gives the mode for `fesetround`.
int take_rounding(Decoder& decoder);
Action with_rounding(int mode, Action action);

}  // namespace stand_in
