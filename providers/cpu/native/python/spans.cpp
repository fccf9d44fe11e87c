#include "python/spans.h"

#include <algorithm>
#include <array>

#include "runtime/program.h"

namespace epkit {
namespace {

enum SpanField { kName, kStart, kDuration, kNodes, kInputs, kOutputs, kDetails, kFieldCount };

py::tuple to_tuple(Recording::Signature rest) {
  py::list tensors;
  while (!rest.empty()) {
    const int64_t dtype = rest[0];
    const int64_t rank = rest[1];
    py::tuple dims(rank);
    for (int64_t axis = 0; axis < rank; ++axis) {
      dims[axis] = rest[2 + axis];
    }
    tensors.append(py::make_tuple(dtype, dims));
    rest = rest.subspan(2 + rank);
  }
  return tensors;
}

py::object field_of(py::handle span, SpanField field) {
  return py::reinterpret_borrow<py::object>(PyTuple_GET_ITEM(span.ptr(), field));
}

// Fills the tuple directly, since calling the class would run Python code for every step.
py::object new_span(PyTypeObject* type, std::array<py::object, kFieldCount> fields) {
  PyObject* span = type->tp_alloc(type, kFieldCount);
  if (!span) {
    throw py::error_already_set();
  }
  for (int field = 0; field < kFieldCount; ++field) {
    PyTuple_SET_ITEM(span, field, fields[field].release().ptr());
  }
  PyObject_GC_UnTrack(span);  // Nothing in it can refer back to it.
  return py::reinterpret_steal<py::object>(span);
}

}  // namespace

py::list SpanMaker::spans_of(const Recording& recording) {
  py::list spans;
  for (const Recording::Record& record : recording.records()) {
    auto& [inputs, outputs] = entries_[record.step];
    const py::handle label = held(record.step->label);
    spans.append(new_span(
        Py_TYPE(label.ptr()),
        {field_of(label, kName), py::int_(record.start_ns), py::int_(record.duration_ns),
         field_of(label, kNodes), inputs.tuple_of(recording.signature(record.inputs)),
         outputs.tuple_of(recording.signature(record.outputs)), field_of(label, kDetails)}));
  }
  return spans;
}

py::object SpanMaker::Entry::tuple_of(Recording::Signature wanted) {
  if (!tuple || !std::ranges::equal(signature, wanted)) {
    // Build it first: allocating may run the garbage collector, and let another thread in here.
    py::tuple made = to_tuple(wanted);
    signature.assign(wanted.begin(), wanted.end());
    tuple = std::move(made);
  }
  return tuple;
}

}  // namespace epkit
