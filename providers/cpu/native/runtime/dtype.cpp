#include "runtime/dtype.h"

namespace epkit {
namespace {

struct Facts {
  const char* name;
  int64_t size;
};

constexpr Facts kFacts[kDTypeCount] = {
    {"undefined", 1},      {"float", 4},      {"uint8", 1},
    {"int8", 1},           {"uint16", 2},     {"int16", 2},
    {"int32", 4},          {"int64", 8},      {"string", sizeof(String)},
    {"bool", 1},           {"float16", 2},    {"double", 8},
    {"uint32", 4},         {"uint64", 8},     {"complex64", 8},
    {"complex128", 16},    {"bfloat16", 2},   {"float8e4m3fn", 1},
    {"float8e4m3fnuz", 1}, {"float8e5m2", 1}, {"float8e5m2fnuz", 1},
    {"uint4", 1},          {"int4", 1},       {"float4e2m1", 1},
    {"float8e8m0", 1},     {"uint2", 1},      {"int2", 1},
    {"float6e2m3", 1},     {"float6e3m2", 1},
};

}  // namespace

DType dtype_from_code(int64_t code) {
  require(code > 0 && code < kDTypeCount, code, " is not an element type");
  return static_cast<DType>(code);
}

int64_t size_of(DType dtype) {
  return kFacts[static_cast<int>(dtype)].size;
}

void append(std::string& text, DType dtype) {
  text += kFacts[static_cast<int>(dtype)].name;
}

}  // namespace epkit
