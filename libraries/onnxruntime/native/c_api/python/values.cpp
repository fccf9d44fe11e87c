// Values on their way into a run, and out of it.
#include "c_api/python/shared.h"
#include "interpreter/arrays.h"

namespace epkit::c_api {
namespace {

constexpr auto kBytes = ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;

Object to_array(Tensor& tensor) {
  if (tensor.array) {
    return *Held(tensor.array);
  }
  if (bits_of(tensor.type) >= 8) {
    auto array = python::array_over(tensor.data, tensor.size, tensor.type, tensor.shape);
    tensor.array = Held(array).shared();
    return array;
  }
  const auto shape =
      python::tuple_of(tensor.shape.size(), [&](size_t axis) { return tensor.shape[axis]; });
  if (tensor.has_strings()) {
    const auto string = [&](size_t index) -> std::string_view { return tensor.strings[index]; };
    return call("array_of_strings", python::tuple_of(tensor.strings.size(), string), shape);
  }
  const int64_t size[] = {static_cast<int64_t>(tensor.size)};
  return call("unpack", python::array_over(tensor.data, tensor.size, kBytes, size),
              int{tensor.type}, shape);
}

OrtValue from_array(const Object& array) {
  const auto tensor = std::make_shared<Tensor>();
  tensor->type = python::element_type_of(array);
  const size_t bits = bits_of(tensor->type);
  const python::Elements elements(array);
  if (elements.is_read_only()) {
    return from_array(array.call_method("copy"));
  }
  tensor->shape.assign(elements.shape().begin(), elements.shape().end());
  if (bits >= 8) {
    tensor->data = elements.data();
    tensor->size = elements.size();
    tensor->array = Held(elements.owner()).shared();
  } else if (tensor->has_strings()) {
    const auto strings = array.call_method("ravel").call_method("tolist");
    for (size_t index = 0, count = strings.size(); index < count; ++index) {
      tensor->strings.push_back(strings[index].text());
    }
  } else {
    const python::Elements packed(call("pack", array));
    tensor->data = packed.data();
    tensor->size = packed.size();
    tensor->allocation = Held(packed.owner()).shared();
  }
  return {ONNX_TYPE_TENSOR, tensor};
}

}  // namespace

Object to_feed(const OrtValue& value) {
  if (value.tensor) {
    return to_array(*value.tensor);
  }
  if (value.kind == ONNX_TYPE_UNKNOWN) {
    return python::none();
  }
  const auto parts = python::tuple_of(value.parts.size(),
                                      [&](size_t index) { return to_feed(value.parts[index]); });
  return value.kind == ONNX_TYPE_MAP ? call("join_map", parts[0], parts[1]) : parts;
}

OrtValue from_result(const Object& result, const OrtTypeInfo* declared) {
  if (declared && declared->kind == ONNX_TYPE_OPTIONAL) {
    declared = declared->optional.element.get();
  }
  if (PyList_Check(result.get())) {
    OrtValue sequence{.kind = ONNX_TYPE_SEQUENCE};
    sequence.element_type = declared ? declared->sequence.element : nullptr;
    for (size_t index = 0, count = result.size(); index < count; ++index) {
      sequence.parts.push_back(from_result(result[index], sequence.element_type.get()));
    }
    return sequence;
  }
  if (PyDict_Check(result.get())) {
    const bool is_typed = declared && declared->kind == ONNX_TYPE_MAP;
    const auto parts = call("split_map", result, is_typed ? int{declared->map.key} : 0,
                            is_typed ? int{declared->map.element->tensor.type} : 0);
    return {.kind = ONNX_TYPE_MAP, .parts = {from_array(parts[0]), from_array(parts[1])}};
  }
  return result.is_none() ? OrtValue() : from_array(result);
}

}  // namespace epkit::c_api
