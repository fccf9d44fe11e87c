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

// Whether all of `text` is a number, and reading it has this outcome.
template <class Number>
bool parse(std::string_view text, Number& number, std::errc outcome = {}) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == outcome && end == text.data() + text.size();
}

// Of a number beyond the range of double: whether it is too large, rather than too small.
bool is_huge(std::string_view text) {
  const std::string_view digits = text.substr(0, text.find_first_of("eE"));
  const auto point = static_cast<int64_t>(std::min(digits.find('.'), digits.size()));
  const auto first = static_cast<int64_t>(digits.find_first_of("123456789"));
  if (digits.size() == text.size()) {
    return first < point;
  }
  const std::string_view power = trimmed(text.substr(digits.size() + 1));
  int64_t exponent;
  return parse(power, exponent) ? exponent > first - point : !power.starts_with('-');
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
  const std::string_view bare = trimmed(text);
  double number;
  if (parse(bare, number)) {
    return number;
  }
  if (!parse(bare, number, std::errc::result_out_of_range)) {
    fail("the text \"", excerpt(text), "\" is not a number");
  }
  return std::copysign(is_huge(bare) ? HUGE_VAL : 0, bare.starts_with('-') ? -1 : 1);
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
