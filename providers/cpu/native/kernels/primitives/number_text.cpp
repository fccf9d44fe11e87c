#include "kernels/primitives/number_text.h"

#include <charconv>

#include "kernels/primitives/scalar.h"

namespace epkit {
namespace {

constexpr size_t kMaxQuoted = 40;

template <class Real>
std::string print_real(Real number) {
  if (!std::isfinite(number)) {
    return std::isnan(number) ? "NaN" : number > 0 ? "INF" : "-INF";
  }
  const Real size = std::fabs(number);
  const bool plain = size == 0 || (size >= static_cast<Real>(1e-4) && size < 1e16);
  const auto format = plain ? std::chars_format::fixed : std::chars_format::scientific;
  char text[48];
  return {text, std::to_chars(text, std::end(text), number, format).ptr};
}

// Without the spaces around it or a plus sign, which from_chars does not take.
std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  text = text.substr(0, text.find_last_not_of(kSpaces) + 1);
  return text.starts_with('+') && !text.starts_with("+-") ? text.substr(1) : text;
}

template <class Number>
bool parse(std::string_view text, Number& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

// Short, and safe to put in a message.
std::string excerpt(std::string_view text) {
  std::string result(text.substr(0, kMaxQuoted));
  std::ranges::replace_if(result, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return text.size() > kMaxQuoted ? result + "..." : result;
}

}  // namespace

std::string print_number(float number) {
  return print_real(number);
}

std::string print_number(double number) {
  return print_real(number);
}

double parse_real(std::string_view text) {
  if (double number; parse(trimmed(text), number)) {
    return number;
  }
  // Beyond the range of double, which gives infinity or zero.
  long double number = 0;
  if (!parse(trimmed(text), number)) {
    fail("the text \"", excerpt(text), "\" is not a number");
  }
  return static_cast<double>(number);
}

int64_t parse_integer(std::string_view text) {
  if (int64_t number; parse(trimmed(text), number)) {
    return number;
  }
  if (uint64_t number; parse(trimmed(text), number)) {
    return static_cast<int64_t>(number);
  }
  return truncate_to<int64_t>(parse_real(text));
}

}  // namespace epkit
