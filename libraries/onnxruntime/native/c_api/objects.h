// The objects that both libraries of the C API handle. None of them needs Python.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "c_api/slot.h"

struct OrtMemoryInfo {
  bool operator==(const OrtMemoryInfo&) const = default;

  std::string name;
  OrtAllocatorType allocator_type = OrtDeviceAllocator;
  OrtMemType memory_type = OrtMemTypeDefault;
  OrtMemoryInfoDeviceType device = OrtMemoryInfoDeviceType_CPU;
  int id = 0;
  uint32_t vendor = 0;
  OrtDeviceMemoryType access = OrtDeviceMemoryType_DEFAULT;
};

struct OrtTensorTypeAndShapeInfo {
  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  bool has_shape = false;
  std::vector<int64_t> shape;      // -1 where a size is not known
  std::vector<std::string> names;  // of the first dimensions
};

struct OrtSequenceTypeInfo {
  std::shared_ptr<const OrtTypeInfo> element;
};

struct OrtOptionalTypeInfo : OrtSequenceTypeInfo {};

struct OrtMapTypeInfo : OrtSequenceTypeInfo {
  ONNXTensorElementDataType key = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
};

// `kind` says which of the other members counts.
struct OrtTypeInfo {
  ONNXType kind = ONNX_TYPE_UNKNOWN;
  OrtTensorTypeAndShapeInfo tensor;
  OrtSequenceTypeInfo sequence;
  OrtOptionalTypeInfo optional;
  OrtMapTypeInfo map;
};

namespace epkit::c_api {

struct Tensor {
  bool has_strings() const { return type == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING; }

  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  std::vector<int64_t> shape;
  void* data = nullptr;
  size_t size = 0;  // in bytes
  std::vector<std::string> strings;
  // Frees `data`, if that came from an allocator.
  std::shared_ptr<void> allocation;
  // numpy's array of `data`, once it has been in a run. A result's owns it. Guarded by the GIL.
  std::shared_ptr<void> array;
};

// The bits of an element, or 0 for a string. Beyond these, onnxruntime's numbers are not ONNX's.
inline size_t bits_of(ONNXTensorElementDataType type) {
  constexpr uint8_t kBits[] = {0,  32, 8,  8,   16, 16, 32, 64, 0, 8, 16, 64,
                               32, 64, 64, 128, 16, 8,  8,  8,  8, 4, 4,  4};
  static_assert(std::size(kBits) == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT4E2M1 + 1);
  if (type <= 0 || type >= std::ssize(kBits)) {
    unsupported("epkit's C API has no tensors of the element type " + std::to_string(type));
  }
  return kBits[type];
}

inline std::string to_text(std::span<const int64_t> shape) {
  std::string text;
  for (const auto size : shape) {
    text += (text.empty() ? "" : ", ") + std::to_string(size);
  }
  return "[" + text + "]";
}

// Null stands for the host's memory.
inline void require_host(const OrtMemoryInfo* memory) {
  if (memory && memory->device != OrtMemoryInfoDeviceType_CPU) {
    unsupported("epkit's C API has no tensors in the memory \"" + memory->name +
                "\". Pass them in the host's memory: epkit copies them to the device.");
  }
}

// One that serves only for a name may have none, as onnxruntime-genai's does.
inline OrtAllocator& with_free(OrtAllocator& allocator) {
  if (!allocator.Free) {
    invalid("the allocator has no Free");
  }
  return allocator;
}

template <class Item>
Item* allocate(OrtAllocator& allocator, size_t count) {
  if (!allocator.Alloc) {
    invalid("the allocator has no Alloc");
  }
  void* memory = count ? allocator.Alloc(&allocator, count * sizeof(Item)) : nullptr;
  if (count && !memory) {
    throw Failure(ORT_FAIL, "cannot allocate " + std::to_string(count * sizeof(Item)) + " bytes");
  }
  return static_cast<Item*>(memory);
}

inline char* copy_text(std::string_view text, OrtAllocator& allocator) {
  char* copy = allocate<char>(allocator, text.size() + 1);
  copy[text.copy(copy, text.size())] = '\0';
  return copy;
}

}  // namespace epkit::c_api

// A copy shares the tensors. An optional value that is absent has the kind "unknown".
struct OrtValue {
  ONNXType kind = ONNX_TYPE_UNKNOWN;
  std::shared_ptr<epkit::c_api::Tensor> tensor = {};
  std::vector<OrtValue> parts = {};  // a sequence's elements, or a map's keys and values
  std::shared_ptr<const OrtTypeInfo> element_type = {};  // of a sequence, which may be empty
};

struct OrtModelMetadata {
  std::string producer_name, graph_name, graph_description, domain, description;
  int64_t version;
  std::map<std::string, std::string, std::less<>> custom;
};
