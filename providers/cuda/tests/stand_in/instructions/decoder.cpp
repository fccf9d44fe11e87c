#include "decoder.h"

#include <algorithm>

namespace stand_in {
namespace {

using Kind = Instruction::Kind;

bool is_type(const std::string& modifier) {
  return modifier == "pred" || (modifier.size() > 1 && std::strchr("bsuf", modifier[0]) &&
                                modifier.find_first_not_of("0123456789", 1) == std::string::npos);
}

bool is_special_register(const std::string& name) {
  return name == "%laneid" || name.starts_with("%tid.") || name.starts_with("%ntid.") ||
         name.starts_with("%ctaid.") || name.starts_with("%nctaid.");
}

// Puts a variable at the end of a space, and gives its address.
size_t append(const ptx::Variable& variable, size_t& end) {
  const size_t start = (end + variable.alignment - 1) / variable.alignment * variable.alignment;
  end = start + variable.size;
  return start;
}

void lay_out(const ptx::Module& module, const ptx::Entry& entry, Kernel& kernel,
             std::map<std::string, uint64_t>& addresses) {
  for (const ptx::Variable& parameter : entry.parameters) {
    addresses[parameter.name] = append(parameter, kernel.parameter_bytes);
    kernel.parameters.push_back({addresses[parameter.name], parameter.size});
  }
  std::vector<ptx::Variable> variables = module.variables;
  variables.insert(variables.end(), entry.variables.begin(), entry.variables.end());
  std::ranges::stable_partition(variables, [](const auto& variable) { return variable.size > 0; });
  for (const ptx::Variable& variable : variables) {
    if (variable.space == "shared") {
      addresses[variable.name] = append(variable, kernel.static_shared_bytes);
    } else if (variable.space == "local") {
      addresses[variable.name] = append(variable, kernel.local_bytes);
    }
  }
}

Action decode_plain(Decoder& decoder) {
  for (const auto family : {decode_movement, decode_comparison, decode_conversion}) {
    if (Action action = family(decoder)) return action;
  }
  return decoder.has_float_type() ? decode_float(decoder) : decode_integer(decoder);
}

Instruction decode_statement(const ptx::Statement& statement, const ptx::Entry& entry,
                             Slots& slots) {
  Instruction instruction;
  instruction.text = statement.text;
  instruction.is_guarded = !statement.guard.empty();
  instruction.guard_negated = statement.guard_negated;
  if (instruction.is_guarded) instruction.guard = slots.of(statement.guard);

  Decoder decoder(statement, slots);
  const std::string& opcode = statement.opcode;
  decoder.take("uni");
  if (opcode == "bra") {
    instruction.kind = Kind::kBranch;
    instruction.target = entry.labels.at(statement.operands.at(0).items.at(0));
  } else if (opcode == "ret" || opcode == "exit") {
    instruction.kind = Kind::kExit;
  } else if (opcode == "trap") {
    instruction.action = [](Warp&, Lanes) { throw Fault(kIllegalInstruction, "a trap"); };
  } else if ((instruction.action = decode_collective(decoder, instruction.members))) {
    instruction.kind = Kind::kCollective;
  } else if (opcode == "bar" || opcode == "barrier") {
    instruction.kind = Kind::kBarrier;
    decoder.expect(decoder.take("sync") && decoder.operand_count() == 1 && !instruction.is_guarded);
  } else {
    instruction.action = decode_plain(decoder);
    decoder.expect(instruction.action != nullptr);
  }
  decoder.expect_no_modifiers();
  return instruction;
}

}  // namespace

Kernel decode(const ptx::Module& module, const ptx::Entry& entry,
              const std::map<std::string, uint64_t>& globals) {
  Kernel kernel;
  kernel.name = entry.name;
  kernel.max_threads = entry.max_threads;
  std::map<std::string, uint64_t> addresses = globals;
  lay_out(module, entry, kernel, addresses);
  Slots slots(kernel, std::move(addresses));
  for (const ptx::Statement& statement : entry.statements) {
    kernel.instructions.push_back(decode_statement(statement, entry, slots));
  }
  return kernel;
}

Slot Slots::of(const std::string& name) {
  const auto [place, is_new] = slots_.try_emplace(name, kernel_.slot_count);
  const Slot slot = place->second;
  if (!is_new) return slot;
  ++kernel_.slot_count;
  if (addresses_.contains(name)) {
    kernel_.constants.emplace_back(slot, addresses_[name]);
  } else if (name[0] == '-' || std::isdigit(name[0])) {
    kernel_.constants.emplace_back(slot, ptx::literal(name));
  } else if (name == "WARP_SZ") {
    kernel_.constants.emplace_back(slot, kWarpSize);
  } else if (is_special_register(name)) {
    kernel_.special_registers.emplace_back(slot, name);
  } else {
    const bool is_declared = name.find('#') != std::string::npos || name.starts_with("%SP");
    const bool is_numbered = name[0] == '%' && std::isdigit(name.back());
    if (name != "_" && !is_declared && !is_numbered) {
      throw Fault(kInvalidPtx, "unknown name " + name);
    }
  }
  return slot;
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

std::string_view Decoder::take_one(std::initializer_list<std::string_view> choices) {
  for (const std::string_view choice : choices) {
    if (take(choice)) return choice;
  }
  return "";
}

Type Decoder::take_type() {
  const auto found = std::ranges::find_if(modifiers_, is_type);
  expect(found != modifiers_.end());
  const std::string name = *found;
  modifiers_.erase(found);
  const Type type = name == "pred" ? Type{'b', 1} : Type{name[0], std::stoi(name.substr(1))};
  expect(type.bits <= 64);
  return type;
}

bool Decoder::has_float_type() const {
  return std::ranges::any_of(modifiers_,
                             [](const auto& each) { return is_type(each) && each[0] == 'f'; });
}

void Decoder::expect(bool understood) const {
  if (!understood) throw Fault(kInvalidPtx, "the stand-in does not know " + statement_.text);
}

Slot Decoder::slot(size_t operand) {
  const std::vector<Slot> all = slots(operand);
  expect(all.size() == 1);
  return all[0];
}

std::vector<Slot> Decoder::slots(size_t operand) {
  expect(operand < operand_count() && !statement_.operands[operand].negated);
  std::vector<Slot> result;
  for (const std::string& item : statement_.operands[operand].items) {
    result.push_back(slots_.of(item));
  }
  return result;
}

uint64_t Decoder::number(size_t operand) const {
  return ptx::literal(statement_.operands.at(operand).items.at(0));
}

}  // namespace stand_in
