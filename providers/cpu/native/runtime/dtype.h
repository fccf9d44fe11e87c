// Element types, and the step from a run-time type to a template argument.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/fault.h"

namespace epkit {

// Numbered as in ONNX. Types narrower than a byte take a byte each, in its low bits.
enum class DType : uint8_t {
  kUndefined,
  kFloat,
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kInt32,
  kInt64,
  kString,
  kBool,
  kFloat16,
  kDouble,
  kUint32,
  kUint64,
  kComplex64,
  kComplex128,
  kBfloat16,
  kFloat8E4M3Fn,
  kFloat8E4M3Fnuz,
  kFloat8E5M2,
  kFloat8E5M2Fnuz,
  kUint4,
  kInt4,
  kFloat4E2M1,
  kFloat8E8M0,
  kUint2,
  kInt2,
  kFloat6E2M3,
  kFloat6E3M2,
};
constexpr int kDTypeCount = static_cast<int>(DType::kFloat6E3M2) + 1;

DType dtype_from_code(int64_t code);
int64_t size_of(DType dtype);
void append(std::string& text, DType dtype);

// An element of a string tensor. The text belongs to a StringPool that outlives the run, so
// kernels that only move data treat strings as any other 8-byte type. All zeros is "".
struct String {
  const std::string* text = nullptr;

  std::string_view view() const { return text ? std::string_view(*text) : std::string_view(); }
  bool operator==(const String& other) const { return view() == other.view(); }
};

template <class T>
inline constexpr DType dtype_of = DType::kUndefined;
// clang-format off
template <> inline constexpr DType dtype_of<float> = DType::kFloat;
template <> inline constexpr DType dtype_of<double> = DType::kDouble;
template <> inline constexpr DType dtype_of<int8_t> = DType::kInt8;
template <> inline constexpr DType dtype_of<int16_t> = DType::kInt16;
template <> inline constexpr DType dtype_of<int32_t> = DType::kInt32;
template <> inline constexpr DType dtype_of<int64_t> = DType::kInt64;
template <> inline constexpr DType dtype_of<uint8_t> = DType::kUint8;
template <> inline constexpr DType dtype_of<uint16_t> = DType::kUint16;
template <> inline constexpr DType dtype_of<uint32_t> = DType::kUint32;
template <> inline constexpr DType dtype_of<uint64_t> = DType::kUint64;
template <> inline constexpr DType dtype_of<bool> = DType::kBool;
template <> inline constexpr DType dtype_of<String> = DType::kString;
// clang-format on

template <class... Ts>
struct Types {
  template <class... More>
  using With = Types<Ts..., More...>;
};
using Floats = Types<float, double>;
using Integers = Types<int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t>;
using Numbers = Integers::With<float, double>;

template <class... Ts>
constexpr bool contains(Types<Ts...>, DType dtype) {
  return ((dtype == dtype_of<Ts>) || ...);
}

// Calls `body` with the C++ type of `dtype`: dispatch(Floats{}, dtype, [&]<class T>() { ... }).
template <class... Ts, class Body>
void dispatch(Types<Ts...>, DType dtype, Body&& body) {
  const bool found = ((dtype == dtype_of<Ts> && (body.template operator()<Ts>(), true)) || ...);
  require(found, "elements of type ", dtype, " are not supported here");
}

// Like dispatch, for code that only moves elements: T is any type of the right size.
template <class Body>
void dispatch_by_size(DType dtype, Body&& body) {
  struct Wide {
    uint64_t halves[2];
  };
  switch (size_of(dtype)) {
    case 1:
      return body.template operator()<uint8_t>();
    case 2:
      return body.template operator()<uint16_t>();
    case 4:
      return body.template operator()<uint32_t>();
    case 8:
      return body.template operator()<uint64_t>();
    default:
      return body.template operator()<Wide>();
  }
}

}  // namespace epkit
