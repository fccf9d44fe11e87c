// The syntax of PTX. What the instructions mean is in instructions/.

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace stand_in::ptx {

// A name or a number; `[name+offset]`; `{a, b}`; or `a|b`.
struct Operand {
  std::vector<std::string> items;
  int64_t offset = 0;
  bool negated = false;
};

// Names that a nested scope declares have been made unique.
struct Statement {
  std::string guard;
  bool guard_negated = false;
  std::string opcode;
  std::vector<std::string> modifiers;
  std::vector<Operand> operands;
  std::string text;
};

struct Variable {
  std::string space;
  std::string name;
  size_t size = 0;  // Zero for dynamic shared memory.
  size_t alignment = 1;
  std::vector<uint8_t> contents;
};

struct Entry {
  std::string name;
  std::vector<Variable> parameters;
  std::vector<Variable> variables;
  std::vector<Statement> statements;
  std::map<std::string, uint32_t> labels;
  uint32_t max_threads = 1024;
};

struct Module {
  std::string target;
  std::vector<Variable> variables;
  std::vector<Entry> entries;
};

// The PTX that a cubin carries if it was compiled with -lineinfo.
std::string extract(const void* cubin);

Module parse(std::string_view text);

// The bits of an integer, or of a float written as 0f or 0d and hexadecimal digits.
uint64_t literal(const std::string& token);

}  // namespace stand_in::ptx
