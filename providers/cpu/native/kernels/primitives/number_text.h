// Numbers as the text of string tensors, independent of the locale.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace epkit {

// The shortest text that reads back as the same number.
std::string print_number(float number);
std::string print_number(double number);
inline std::string print_number(auto integer) {
  return std::to_string(integer);
}

double parse_real(std::string_view text);
// Drops a fraction. A number that only fits in 64 bits without a sign wraps around.
int64_t parse_integer(std::string_view text);

}  // namespace epkit
