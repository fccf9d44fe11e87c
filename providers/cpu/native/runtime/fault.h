// How native code reports errors.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace epkit {

// Becomes an epkit.Error. An invalid value blames the model if it is met while a kernel is
// constructed, and the feeds if it is met during a run.
class Fault : public std::runtime_error {
 public:
  enum class Kind { kInvalid, kOutOfMemory, kCancelled };

  Fault(Kind kind, const std::string& cause) : std::runtime_error(cause), kind(kind) {}

  Kind kind;
  std::string node;  // Filled in by the program.
};

// Pieces of a message. Shapes and element types add overloads of their own.
void append(std::string& text, std::string_view piece);
void append_integer(std::string& text, int64_t number);
void append_real(std::string& text, double number);

template <class T>
  requires std::is_arithmetic_v<T>
void append(std::string& text, T number) {
  if constexpr (std::is_floating_point_v<T>) {
    append_real(text, number);
  } else {
    append_integer(text, static_cast<int64_t>(number));
  }
}

template <class... Pieces>
std::string message(const Pieces&... pieces) {
  std::string text;
  (append(text, pieces), ...);
  return text;
}

[[noreturn]] void throw_fault(Fault::Kind kind, const std::string& cause);

template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Pieces&... pieces) {
  throw_fault(Fault::Kind::kInvalid, message(pieces...));
}

// The message is only put together on failure, so checks are cheap enough for every call.
template <class... Pieces>
inline void require(bool condition, const Pieces&... pieces) {
  if (!condition) [[unlikely]] {
    fail<std::conditional_t<std::is_array_v<Pieces>, const char*, Pieces>...>(pieces...);
  }
}

// Arithmetic on sizes that come from a model or a feed.
inline int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum;
  require(!__builtin_add_overflow(a, b, &sum), "a size overflows: ", a, " + ", b);
  return sum;
}

inline int64_t checked_mul(int64_t a, int64_t b) {
  int64_t product;
  require(!__builtin_mul_overflow(a, b, &product), "a size overflows: ", a, " x ", b);
  return product;
}

}  // namespace epkit
