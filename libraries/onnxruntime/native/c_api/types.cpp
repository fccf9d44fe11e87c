// The types of values, and of a model's inputs and outputs.
#include "c_api/table.h"

namespace epkit::c_api {
namespace {

using TensorInfo = OrtTensorTypeAndShapeInfo;

TensorInfo info_of(const Tensor& tensor) {
  return {tensor.type, true, tensor.shape, {}};
}

OrtTypeInfo type_of(const OrtValue& value) {
  OrtTypeInfo type;
  type.kind = value.kind;
  const auto without_shape = [](const OrtValue& part) {
    auto element = std::make_shared<OrtTypeInfo>(type_of(part));
    element->tensor = {element->tensor.type, false, {}, {}};
    return element;
  };
  if (value.tensor) {
    type.tensor = info_of(*value.tensor);
  } else if (value.kind == ONNX_TYPE_MAP) {
    type.map = {{without_shape(value.parts[1])}, value.parts[0].tensor->type};
  } else if (value.kind == ONNX_TYPE_SEQUENCE) {
    type.sequence = {value.parts.empty() ? value.element_type : without_shape(value.parts[0])};
  }
  return type;
}

OrtTypeInfo* element_of(const OrtSequenceTypeInfo& container) {
  return container.element ? new OrtTypeInfo(*container.element) : new OrtTypeInfo;
}

void serve_tensor_types(OrtApi& api) {
  SERVE(GetTensorTypeAndShape) = [](const OrtValue& value, TensorInfo*& out) {
    out = new TensorInfo(info_of(tensor_of(value)));
  };
  SERVE(GetTensorElementTypeAndShapeDataReference) = [](const OrtValue& value,
                                                        ONNXTensorElementDataType& type,
                                                        const int64_t*& shape, size_t& rank) {
    const Tensor& tensor = tensor_of(value);
    type = tensor.type;
    shape = tensor.shape.data();
    rank = tensor.shape.size();
  };
  SERVE(CreateTensorTypeAndShapeInfo) = [](TensorInfo*& out) { out = new TensorInfo; };
  api.ReleaseTensorTypeAndShapeInfo = destroy;

  SERVE(SetTensorElementType) = [](TensorInfo& info, ONNXTensorElementDataType type) {
    info.type = type;
  };
  SERVE(SetDimensions) = [](TensorInfo& info, const int64_t* sizes, size_t rank) {
    const auto shape = items(sizes, rank, "the shape");
    info.shape.assign(shape.begin(), shape.end());
    info.has_shape = true;
  };
  SERVE(SetSymbolicDimensions) = [](TensorInfo& info, const char** given, size_t count) {
    const auto names = pointers(given, count, "the array of names");
    info.names.assign(names.begin(), names.end());
    info.shape.resize(std::max(count, info.shape.size()), -1);
    info.has_shape = true;
  };

  SERVE(GetTensorElementType) = [](const TensorInfo& info, ONNXTensorElementDataType& out) {
    out = info.type;
  };
  SERVE(TensorTypeAndShape_HasShape) = [](const TensorInfo& info) { return info.has_shape; };
  SERVE(GetDimensionsCount) = [](const TensorInfo& info, size_t& out) { out = info.shape.size(); };
  SERVE(GetDimensions) = [](const TensorInfo& info, int64_t* sizes, size_t room) {
    const auto out = items(sizes, std::min(room, info.shape.size()), "the array of sizes");
    std::copy_n(info.shape.begin(), out.size(), out.begin());
  };
  SERVE(GetSymbolicDimensions) = [](const TensorInfo& info, const char** names, size_t room) {
    const auto out = items(names, std::min(room, info.shape.size()), "the array of names");
    for (size_t axis = 0; axis < out.size(); ++axis) {
      out[axis] = axis < info.names.size() ? info.names[axis].c_str() : "";
    }
  };
  // As in onnxruntime, it is -1 if a size is not known.
  SERVE(GetTensorShapeElementCount) = [](const TensorInfo& info, size_t& out) {
    int64_t count = 1;
    for (const int64_t size : info.shape) {
      if (size < 0 || count < 0) {
        count = -1;
      } else if (__builtin_mul_overflow(count, size, &count)) {
        invalid("the shape " + to_text(info.shape) + " has too many elements to count");
      }
    }
    out = count;
  };
}

}  // namespace

void serve_types(OrtApi& api) {
  serve_tensor_types(api);
  SERVE(GetTypeInfo) = [](const OrtValue& value, OrtTypeInfo*& out) {
    out = new OrtTypeInfo(type_of(value));
  };
  api.ReleaseTypeInfo = destroy;
  SERVE(GetOnnxTypeFromTypeInfo) = [](const OrtTypeInfo& type, ONNXType& out) { out = type.kind; };

  // A cast gives a part of the type, which the caller does not own, or null for another kind.
  SERVE(CastTypeInfoToTensorInfo) = [](const OrtTypeInfo& type, const TensorInfo*& out) {
    out = type.kind == ONNX_TYPE_TENSOR ? &type.tensor : nullptr;
  };
  SERVE(CastTypeInfoToSequenceTypeInfo) = [](const OrtTypeInfo& type,
                                             const OrtSequenceTypeInfo*& out) {
    out = type.kind == ONNX_TYPE_SEQUENCE ? &type.sequence : nullptr;
  };
  SERVE(CastTypeInfoToOptionalTypeInfo) = [](const OrtTypeInfo& type,
                                             const OrtOptionalTypeInfo*& out) {
    out = type.kind == ONNX_TYPE_OPTIONAL ? &type.optional : nullptr;
  };
  SERVE(CastTypeInfoToMapTypeInfo) = [](const OrtTypeInfo& type, const OrtMapTypeInfo*& out) {
    out = type.kind == ONNX_TYPE_MAP ? &type.map : nullptr;
  };
  api.ReleaseSequenceTypeInfo = [](OrtSequenceTypeInfo*) {};
  api.ReleaseMapTypeInfo = [](OrtMapTypeInfo*) {};

  SERVE(GetSequenceElementType) = [](const OrtSequenceTypeInfo& sequence, OrtTypeInfo*& out) {
    out = element_of(sequence);
  };
  SERVE(GetOptionalContainedTypeInfo) = [](const OrtOptionalTypeInfo& optional, OrtTypeInfo*& out) {
    out = element_of(optional);
  };
  SERVE(GetMapValueType) = [](const OrtMapTypeInfo& map, OrtTypeInfo*& out) {
    out = element_of(map);
  };
  SERVE(GetMapKeyType) = [](const OrtMapTypeInfo& map, ONNXTensorElementDataType& out) {
    out = map.key;
  };
}

}  // namespace epkit::c_api
