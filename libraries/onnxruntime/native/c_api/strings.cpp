// Tensors of strings.
#include "c_api/table.h"

namespace epkit::c_api {
namespace {

std::vector<std::string>& strings_of(const OrtValue& value) {
  if (!tensor_of(value).has_strings()) {
    invalid("the tensor does not hold strings");
  }
  return value.tensor->strings;
}

std::vector<std::string>& strings_of(const OrtValue& value, size_t expected) {
  auto& strings = strings_of(value);
  if (strings.size() != expected) {
    invalid("the tensor has " + std::to_string(strings.size()) + " strings, not " +
            std::to_string(expected));
  }
  return strings;
}

std::string& string_at(const OrtValue& value, size_t index) {
  check_index(index, strings_of(value).size());
  return value.tensor->strings[index];
}

size_t total_length(const std::vector<std::string>& strings) {
  size_t length = 0;
  for (const auto& string : strings) {
    length += string.size();
  }
  return length;
}

char* room_for(size_t needed, void* buffer, size_t size) {
  if (size < needed) {
    invalid("the buffer has " + std::to_string(size) + " bytes, and needs " +
            std::to_string(needed));
  }
  return items(static_cast<char*>(buffer), needed, "the buffer").data();
}

}  // namespace

void serve_strings(OrtApi& api) {
  SERVE(FillStringTensor) = [](OrtValue& value, const char* const* given, size_t count) {
    auto& strings = strings_of(value, count);
    std::ranges::copy(pointers(given, count, "the array of strings"), strings.begin());
  };
  SERVE(FillStringTensorElement) = [](OrtValue& value, std::string_view text, size_t index) {
    string_at(value, index) = text;
  };
  SERVE(GetResizedStringTensorElementBuffer) = [](OrtValue& value, size_t index, size_t length,
                                                  char*& out) {
    auto& string = string_at(value, index);
    string.resize(length);
    out = string.data();
  };

  SERVE(GetStringTensorDataLength) = [](const OrtValue& value, size_t& out) {
    out = total_length(strings_of(value));
  };
  SERVE(GetStringTensorContent) = [](const OrtValue& value, void* buffer, size_t size,
                                     size_t* offsets, size_t count) {
    const auto& strings = strings_of(value, count);
    char* bytes = room_for(total_length(strings), buffer, size);
    auto offset = items(offsets, count, "the array of offsets").begin();
    size_t written = 0;
    for (const auto& string : strings) {
      *offset++ = written;
      written += string.copy(bytes + written, string.size());
    }
  };
  SERVE(GetStringTensorElementLength) = [](const OrtValue& value, size_t index, size_t& out) {
    out = string_at(value, index).size();
  };
  SERVE(GetStringTensorElement) = [](const OrtValue& value, size_t size, size_t index,
                                     void* buffer) {
    const auto& string = string_at(value, index);
    string.copy(room_for(string.size(), buffer, size), string.size());
  };
}

}  // namespace epkit::c_api
