#include "runtime/fault.h"

#include <cstdio>

namespace epkit {

void append(std::string& text, std::string_view piece) {
  text += piece;
}

void append_integer(std::string& text, int64_t number) {
  text += std::to_string(number);
}

void append_real(std::string& text, double number) {
  char digits[32];
  std::snprintf(digits, sizeof digits, "%g", number);
  text += digits;
}

void throw_fault(Fault::Kind kind, const std::string& cause) {
  throw Fault(kind, cause);
}

}  // namespace epkit
