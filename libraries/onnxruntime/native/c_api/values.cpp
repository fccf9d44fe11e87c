// Tensors, sequences and maps.
#include "c_api/table.h"

namespace epkit::c_api {
namespace {

constexpr size_t kMaxRank = 64;                   // numpy's
constexpr size_t kMaxElements = size_t{1} << 56;  // So that the number of bits fits too.

size_t count_of(std::span<const int64_t> shape) {
  size_t product = 1;  // of the sizes other than 0, as numpy limits it
  for (const int64_t size : shape) {
    if (size < 0 || static_cast<size_t>(size) > kMaxElements / product) {
      invalid("no tensor has the shape " + to_text(shape));
    }
    product *= std::max<int64_t>(size, 1);
  }
  return std::ranges::count(shape, 0) ? 0 : product;
}

// It has no memory yet, other than for strings.
std::shared_ptr<Tensor> new_tensor(const int64_t* sizes, size_t rank,
                                   ONNXTensorElementDataType type) {
  if (rank > kMaxRank) {
    invalid("a tensor has at most " + std::to_string(kMaxRank) + " dimensions");
  }
  const auto shape = items(sizes, rank, "the shape");
  auto tensor = std::make_shared<Tensor>();
  tensor->type = type;
  tensor->shape.assign(shape.begin(), shape.end());
  tensor->size = (count_of(shape) * bits_of(type) + 7) / 8;
  if (tensor->has_strings()) {
    tensor->strings.resize(count_of(shape));
  }
  return tensor;
}

OrtAllocator& for_tensors(OrtAllocator& allocator) {
  require_host(allocator.Info ? allocator.Info(&allocator) : nullptr);
  return with_free(allocator);
}

void own(Tensor& tensor, void* data, OrtAllocator& allocator) {
  tensor.data = data;
  if (data) {
    tensor.allocation.reset(data, [&allocator](void* data) { allocator.Free(&allocator, data); });
  }
}

std::shared_ptr<Tensor> borrowed_tensor(void* data, size_t size, const int64_t* shape, size_t rank,
                                        ONNXTensorElementDataType type) {
  auto tensor = new_tensor(shape, rank, type);
  if (tensor->has_strings()) {
    invalid("a tensor of strings cannot use the caller's memory; use CreateTensorAsOrtValue");
  }
  if (size < tensor->size || (tensor->size && !data)) {
    invalid("a tensor of the shape " + to_text(tensor->shape) + " needs " +
            std::to_string(tensor->size) + " bytes, and got " + std::to_string(data ? size : 0));
  }
  tensor->data = data;
  return tensor;
}

// A sequence or a map must outlive the memory that it was made from.
OrtValue copy_of(const OrtValue& value) {
  OrtValue copy{.kind = value.kind};
  if (const auto& source = value.tensor) {
    copy.tensor = new_tensor(source->shape.data(), source->shape.size(), source->type);
    copy.tensor->strings = source->strings;
    own(*copy.tensor, allocate<char>(default_allocator(), source->size), default_allocator());
    std::copy_n(static_cast<char*>(source->data), source->size,
                static_cast<char*>(copy.tensor->data));
  }
  for (const auto& part : value.parts) {
    copy.parts.push_back(copy_of(part));
  }
  return copy;
}

void check_map(std::span<const OrtValue* const> parts) {
  if (parts.size() != 2) {
    invalid("a map is made of two tensors: its keys and its values");
  }
  const Tensor &keys = tensor_of(*parts[0]), &values = tensor_of(*parts[1]);
  if (keys.shape.size() != 1 || keys.shape != values.shape) {
    invalid("a map needs as many values as keys, in one dimension, and got " + to_text(keys.shape) +
            " and " + to_text(values.shape));
  }
  if (!keys.has_strings() && keys.type != ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64) {
    invalid("a map's keys must be strings or int64");
  }
}

void check_sequence(std::span<const OrtValue* const> parts) {
  for (const OrtValue* part : parts) {
    const OrtValue& first = *parts[0];
    if (part->kind != first.kind || (first.kind != ONNX_TYPE_MAP && !first.tensor) ||
        (first.tensor && part->tensor->type != first.tensor->type)) {
      invalid("a sequence's elements must be maps, or tensors of one element type");
    }
  }
}

const std::vector<OrtValue>& parts_of(const OrtValue& value) {
  if (value.kind != ONNX_TYPE_SEQUENCE && value.kind != ONNX_TYPE_MAP) {
    invalid("the value is neither a sequence nor a map");
  }
  return value.parts;
}

void* data_of(const OrtValue& value) {
  Tensor& tensor = tensor_of(value);
  return tensor.has_strings() ? tensor.strings.data() : tensor.data;
}

void serve_creation(OrtApi& api) {
  SERVE(CreateTensorAsOrtValue) = [](OrtAllocator& allocator, const int64_t* shape, size_t rank,
                                     ONNXTensorElementDataType type, OrtValue*& out) {
    const auto tensor = new_tensor(shape, rank, type);
    own(*tensor, allocate<char>(for_tensors(allocator), tensor->size), allocator);
    out = new OrtValue{ONNX_TYPE_TENSOR, tensor};
  };
  SERVE(CreateTensorWithDataAsOrtValue) = [](const OrtMemoryInfo* memory, void* data, size_t size,
                                             const int64_t* shape, size_t rank,
                                             ONNXTensorElementDataType type, OrtValue*& out) {
    require_host(memory);
    out = new OrtValue{ONNX_TYPE_TENSOR, borrowed_tensor(data, size, shape, rank, type)};
  };
  SERVE(CreateTensorWithDataAndDeleterAsOrtValue) =
      [](OrtAllocator& deleter, void* data, size_t size, const int64_t* shape, size_t rank,
         ONNXTensorElementDataType type, OrtValue*& out) {
        const auto tensor = borrowed_tensor(data, size, shape, rank, type);
        own(*tensor, data, for_tensors(deleter));
        out = new OrtValue{ONNX_TYPE_TENSOR, tensor};
      };
  SERVE(CreateValue) = [](const OrtValue* const* given, size_t count, ONNXType kind,
                          OrtValue*& out) {
    if (kind != ONNX_TYPE_MAP && kind != ONNX_TYPE_SEQUENCE) {
      invalid("CreateValue makes only sequences and maps");
    }
    const auto parts = pointers(given, count, "the array of values");
    kind == ONNX_TYPE_MAP ? check_map(parts) : check_sequence(parts);
    OrtValue value{.kind = kind};
    for (const OrtValue* part : parts) {
      value.parts.push_back(copy_of(*part));
    }
    out = new OrtValue(std::move(value));
  };
  api.ReleaseValue = destroy;
}

void serve_contents(OrtApi& api) {
  SERVE(GetValueType) = [](const OrtValue& value, ONNXType& out) { out = value.kind; };
  SERVE(HasValue) = [](const OrtValue& value, int& out) { out = value.kind != ONNX_TYPE_UNKNOWN; };
  SERVE(IsTensor) = [](const OrtValue& value, int& out) { out = value.kind == ONNX_TYPE_TENSOR; };
  SERVE(IsSparseTensor) = [](const OrtValue&, int& out) { out = 0; };

  SERVE(GetTensorMutableData) = [](OrtValue& value, void*& out) { out = data_of(value); };
  SERVE(GetTensorData) = [](const OrtValue& value, const void*& out) { out = data_of(value); };
  SERVE(GetTensorSizeInBytes) = [](const OrtValue& value, size_t& out) {
    if (tensor_of(value).has_strings()) {
      invalid("a tensor of strings has no size in bytes; use GetStringTensorDataLength");
    }
    out = value.tensor->size;
  };
  SERVE(GetTensorMemoryInfo) = [](const OrtValue& value, const OrtMemoryInfo*& out) {
    tensor_of(value);
    out = &host_memory();
  };
  SERVE(TensorAt) = [](OrtValue& value, const int64_t* given, size_t count, void*& out) {
    const Tensor& tensor = tensor_of(value);
    if (bits_of(tensor.type) < 8 || count != tensor.shape.size()) {
      invalid("TensorAt needs elements of whole bytes, and an index for each dimension");
    }
    size_t offset = 0, axis = 0;
    for (const int64_t index : items(given, count, "the array of indices")) {
      check_index(index, tensor.shape[axis]);
      offset = offset * tensor.shape[axis++] + index;
    }
    out = static_cast<char*>(tensor.data) + offset * bits_of(tensor.type) / 8;
  };

  SERVE(GetValueCount) = [](const OrtValue& value, size_t& out) { out = parts_of(value).size(); };
  SERVE(GetValue) = [](const OrtValue& value, int index, OrtAllocator*, OrtValue*& out) {
    check_index(index, parts_of(value).size());
    out = new OrtValue(value.parts[index]);
  };
}

}  // namespace

Tensor& tensor_of(const OrtValue& value) {
  if (!value.tensor) {
    invalid("the value is not a tensor");
  }
  return *value.tensor;
}

void serve_values(OrtApi& api) {
  serve_creation(api);
  serve_contents(api);
}

}  // namespace epkit::c_api
