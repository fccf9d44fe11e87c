#include "ptx.h"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "fault.h"

namespace stand_in::ptx {
namespace {

bool in_word(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) || c == '_' || c == '$' || c == '%' ||
         c == '.';
}

// Leaves out comments, and the directives that are only for debuggers and optimisers.
std::vector<std::string> tokenize(std::string_view text) {
  std::vector<std::string> tokens;
  size_t at = 0;
  while (at < text.size()) {
    size_t end = at;
    while (end < text.size() && (in_word(text[end]) || text.substr(end, 2) == "::")) {
      end += text[end] == ':' ? 2 : 1;
    }
    const std::string_view token = text.substr(at, std::max<size_t>(end - at, 1));
    if (token == ".loc" || token == ".file" || token == ".pragma" || text.substr(at, 2) == "//") {
      at = text.find('\n', at);
      continue;
    }
    if (!std::isspace(static_cast<unsigned char>(token[0]))) tokens.emplace_back(token);
    at += token.size();
  }
  return tokens;
}

std::vector<std::string> split_at_dots(const std::string& word) {
  std::vector<std::string> parts(1);
  for (const char c : word) {
    if (c == '.') {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

class Parser {
 public:
  explicit Parser(std::string_view text) : tokens_(tokenize(text)) {}

  Module module() {
    Module module;
    while (at_ < tokens_.size()) {
      if (accept(".visible") || accept(".extern") || accept(".weak")) continue;
      if (accept(".target")) {
        module.target = next();
      } else if (accept(".version") || accept(".address_size")) {
        next();
      } else if (accept(".entry")) {
        module.entries.push_back(entry());
      } else if (accept(".section") || accept(".func")) {
        skip_definition();
      } else {
        module.variables.push_back(variable());
        expect(";");
      }
    }
    return module;
  }

 private:
  struct Scope {
    size_t id;
    std::set<std::string> names;
  };

  const std::string& peek() const {
    require(at_ < tokens_.size(), kInvalidPtx, "the PTX ends too early");
    return tokens_[at_];
  }

  const std::string& next() {
    const std::string& token = peek();
    ++at_;
    return token;
  }

  bool accept(std::string_view token) {
    if (peek() != token) return false;
    ++at_;
    return true;
  }

  void expect(const std::string& token) {
    if (!accept(token)) throw Fault(kInvalidPtx, "expected " + token + " before " + peek());
  }

  void skip_definition() {
    while (!accept("{")) {
      if (next() == ";") return;
    }
    for (int depth = 1; depth > 0;) {
      const std::string& token = next();
      depth += (token == "{") - (token == "}");
    }
  }

  std::string signed_word() { return accept("-") ? "-" + next() : next(); }

  Variable variable() {
    Variable variable;
    variable.space = next().substr(1);
    size_t element = 0;
    while (peek()[0] == '.') {
      const std::string& word = next();
      if (word == ".align") {
        // After the type, it is the alignment of what a pointer points to.
        const size_t alignment = literal(next());
        if (element == 0) variable.alignment = alignment;
      } else if (word.size() > 2 && std::isdigit(word[2])) {
        element = std::stoul(word.substr(2)) / 8;
      }
    }
    if (element == 0) throw Fault(kInvalidPtx, "unknown directive ." + variable.space);
    variable.name = next();
    variable.alignment = std::max(variable.alignment, element);
    variable.size = element;
    if (accept("[")) {
      variable.size *= peek() == "]" ? 0 : literal(next());
      expect("]");
    }
    if (accept("=")) {
      for (const std::string& item : operand().items) {
        const uint64_t bits = literal(item);
        for (size_t byte = 0; byte < element; ++byte) {
          variable.contents.push_back(bits >> (8 * byte));
        }
      }
    }
    return variable;
  }

  Entry entry() {
    Entry entry;
    entry.name = next();
    expect("(");
    while (!accept(")")) {
      entry.parameters.push_back(variable());
      accept(",");
    }
    while (!accept("{")) {
      if (next() != ".maxntid") continue;
      entry.max_threads = literal(next());
      while (accept(",")) {
        entry.max_threads *= literal(next());
      }
    }
    body(entry);
    return entry;
  }

  void body(Entry& entry) {
    while (true) {
      if (accept("{")) {
        scopes_.push_back({at_, {}});
      } else if (accept("}")) {
        if (scopes_.empty()) return;
        scopes_.pop_back();
      } else if (peek().starts_with(".reg")) {
        declare_registers();
      } else if (peek()[0] == '.') {
        entry.variables.push_back(variable());
        expect(";");
      } else if (tokens_.at(at_ + 1) == ":") {
        entry.labels[next()] = entry.statements.size();
        expect(":");
      } else {
        entry.statements.push_back(statement());
      }
    }
  }

  // The entry's own registers need no record: each gets a slot when it is first named.
  void declare_registers() {
    while (!accept(";")) {
      const std::string& word = next();
      if (!scopes_.empty()) scopes_.back().names.insert(word);
    }
  }

  std::string resolved(const std::string& name) const {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (scope->names.contains(name)) return "%" + name + "#" + std::to_string(scope->id);
    }
    return name;
  }

  Operand operand() {
    Operand operand;
    operand.negated = accept("!");
    if (accept("[")) {
      operand.items.push_back(resolved(next()));
      if (accept("+")) operand.offset = literal(signed_word());
      expect("]");
    } else if (accept("{") || accept("(")) {
      while (!accept("}") && !accept(")")) {
        operand.items.push_back(resolved(signed_word()));
        accept(",");
      }
    } else {
      do {
        operand.items.push_back(resolved(signed_word()));
      } while (accept("|"));
    }
    return operand;
  }

  Statement statement() {
    Statement statement;
    const size_t start = at_;
    if (accept("@")) {
      statement.guard_negated = accept("!");
      statement.guard = resolved(next());
    }
    const std::vector<std::string> parts = split_at_dots(next());
    statement.opcode = parts[0];
    statement.modifiers.assign(parts.begin() + 1, parts.end());
    while (!accept(";")) {
      statement.operands.push_back(operand());
      accept(",");
    }
    for (size_t index = start; index < at_; ++index) {
      statement.text += tokens_[index] + " ";
    }
    return statement;
  }

  std::vector<std::string> tokens_;
  size_t at_ = 0;
  std::vector<Scope> scopes_;
};

}  // namespace

std::string extract(const void* cubin) {
  const char* bytes = static_cast<const char*>(cubin);
  require(std::memcmp(bytes, ELFMAG, SELFMAG) == 0, kInvalidImage, "the image is not a cubin");
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(bytes);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(bytes + header->e_shoff);
  const char* names = bytes + sections[header->e_shstrndx].sh_offset;
  for (int index = 0; index < header->e_shnum; ++index) {
    if (std::string_view(names + sections[index].sh_name) == ".nv_debug_ptx_txt") {
      std::string text(bytes + sections[index].sh_offset, sections[index].sh_size);
      std::ranges::replace(text, '\0', '\n');
      return text;
    }
  }
  throw Fault(kInvalidImage, "the cubin carries no PTX: compile it with -lineinfo");
}

Module parse(std::string_view text) {
  return Parser(text).module();
}

uint64_t literal(const std::string& token) {
  if (token.size() > 2 && token[0] == '0' && std::strchr("fFdD", token[1])) {
    return std::stoull(token.substr(2), nullptr, 16);
  }
  return std::stoull(token, nullptr, 0);
}

}  // namespace stand_in::ptx
