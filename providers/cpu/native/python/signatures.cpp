#include "python/signatures.h"

namespace epkit {
namespace {

py::tuple to_tuple(const StepRecord::Signature& signature) {
  py::tuple result(signature.size());
  for (size_t index = 0; index < signature.size(); ++index) {
    const auto& [dtype, shape] = signature[index];
    py::tuple dims(shape.rank());
    for (int axis = 0; axis < shape.rank(); ++axis) {
      dims[axis] = shape[axis];
    }
    result[index] = py::make_tuple(static_cast<int>(dtype), dims);
  }
  return result;
}

}  // namespace

std::pair<py::object, py::object> SignatureCache::tuples_of(const StepRecord& record) {
  auto& [inputs, outputs] = entries_[record.step];
  return {inputs.tuple_of(record.inputs), outputs.tuple_of(record.outputs)};
}

py::object SignatureCache::Entry::tuple_of(const StepRecord::Signature& wanted) {
  if (!tuple || signature != wanted) {
    // Made first, since allocating may collect garbage and so let another thread in here.
    py::tuple made = to_tuple(wanted);
    signature = wanted;
    tuple = std::move(made);
  }
  return tuple;
}

}  // namespace epkit
