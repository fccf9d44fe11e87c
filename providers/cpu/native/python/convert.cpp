#include "python/convert.h"

#include <cstring>

#include "epkit/gil.h"
#include "runtime/program.h"

namespace epkit {
namespace {

py::object data_type_class() {
  return py::module_::import("epkit.sdk").attr("DataType");
}

// numpy releases the GIL while it allocates or copies a large array.
py::array new_array(const py::dtype& dtype, py::array::ShapeContainer shape) {
  return parking_at_exit([&] { return py::array(dtype, std::move(shape)); });
}

// The SDK knows how numpy spells each type. Its answers are kept for the life of the process.
py::handle numpy_dtypes[kDTypeCount];

py::dtype to_numpy(DType dtype) {
  py::handle& known = numpy_dtypes[static_cast<int>(dtype)];
  if (!known) {
    const py::object type = call_python(data_type_class(), py::make_tuple(static_cast<int>(dtype)));
    known = parking_at_exit([&] { return py::object(type.attr("numpy")).release(); });
  }
  return py::reinterpret_borrow<py::dtype>(known);
}

DType from_numpy(const py::dtype& dtype) {
  for (int code = 1; code < kDTypeCount; ++code) {
    if (dtype.is(numpy_dtypes[code])) {
      return static_cast<DType>(code);
    }
  }
  const py::object type = call_python(data_type_class().attr("of"), py::make_tuple(dtype));
  const DType result = dtype_from_code(py::int_(type));
  to_numpy(result);
  return result;
}

// Text that is not UTF-8 travels as lone surrogates, and so comes back unchanged.
std::string encode(py::handle text) {
  if (py::isinstance<py::bytes>(text)) {
    return text.cast<std::string>();
  }
  require(py::isinstance<py::str>(text), "expected a string, got ", Py_TYPE(text.ptr())->tp_name);
  PyObject* encoded = PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape");
  if (!encoded) {
    PyErr_Clear();
    fail("a string cannot be encoded as UTF-8");
  }
  return py::reinterpret_steal<py::bytes>(encoded);
}

Tensor to_tensor(const py::array& array, StringPool& strings) {
  const DType dtype = from_numpy(array.dtype());
  const Shape shape(std::span<const int64_t>(array.shape(), array.ndim()));
  if (dtype == DType::kString) {
    Tensor tensor(nullptr, dtype, shape);
    String* element = tensor.data<String>();
    for (py::handle text : array.attr("flat")) {
      *element++ = strings.add(encode(text));
    }
    return tensor;
  }
  constexpr int kUsable = int{py::array::c_style} | py::detail::npy_api::NPY_ARRAY_ALIGNED_;
  if ((array.flags() & kUsable) == kUsable) {
    return Tensor::borrow(dtype, shape, array.data());
  }
  const py::array dense = call_python(array.attr("copy"), py::make_tuple("C"));
  Tensor tensor(nullptr, dtype, shape);
  tensor.copy_from(Tensor::borrow(dtype, shape, dense.data()));
  return tensor;
}

py::capsule owner_of(HeapBlock block, const std::shared_ptr<SpareBlocks>& spares) {
  if (block.bytes < SpareBlocks::kSmallest) {
    return py::capsule(block.start.release(), heap_free);
  }
  struct Loan {
    HeapBlock block;
    std::weak_ptr<SpareBlocks> home;
  };
  return py::capsule(new Loan{std::move(block), spares}, [](void* pointer) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(pointer));
    if (const std::shared_ptr<SpareBlocks> home = loan->home.lock()) {
      home->add(std::move(loan->block));
    }
  });
}

py::object to_array(Tensor tensor, const std::shared_ptr<SpareBlocks>& spares) {
  const py::dtype dtype = to_numpy(tensor.dtype());
  py::array::ShapeContainer shape(tensor.shape().begin(), tensor.shape().end());
  if (tensor.dtype() == DType::kString) {
    py::array array = new_array(dtype, std::move(shape));
    auto* element = static_cast<PyObject**>(array.mutable_data());
    for (String text : tensor.span<String>()) {
      Py_XSETREF(*element, decode(text.view()).release().ptr());
      ++element;
    }
    return array;
  }
  const std::byte* data = tensor.raw();
  if (tensor.buffer().on_heap() && tensor.buffer().unique()) {
    const py::capsule owner = owner_of(std::move(tensor).take_buffer().release(), spares);
    return py::array(dtype, std::move(shape), data, owner);
  }
  py::array array = new_array(dtype, std::move(shape));
  Tensor::borrow(tensor.dtype(), tensor.shape(), array.mutable_data()).copy_from(tensor);
  return array;
}

bool is_list(py::handle object) {
  return py::isinstance<py::list>(object) || py::isinstance<py::tuple>(object);
}

template <class... Kinds>
bool all_are(py::handle list) {
  for (py::handle item : list) {
    if (!(py::isinstance<Kinds>(item) || ...)) {
      return false;
    }
  }
  return true;
}

template <class Convert>
auto map_list(py::handle list, Convert convert) {
  std::vector<decltype(convert(list))> result;
  result.reserve(py::len(list));
  for (py::handle item : list) {
    result.push_back(convert(item));
  }
  return result;
}

}  // namespace

py::object call_python(py::handle function, const py::tuple& arguments) {
  PyObject* result =
      parking_at_exit([&] { return PyObject_CallObject(function.ptr(), arguments.ptr()); });
  if (!result) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

py::str decode(std::string_view text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape");
  if (!decoded) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::str>(decoded);
}

Opaque hold(py::handle object) {
  return Opaque(object.inc_ref().ptr(), [](void* pointer) {
    WithGil gil;
    Py_DECREF(static_cast<PyObject*>(pointer));
  });
}

Value to_value(py::handle object, StringPool& strings) {
  const auto convert = [&](py::handle array) {
    return to_tensor(py::reinterpret_borrow<py::array>(array), strings);
  };
  if (py::isinstance<py::array>(object)) {
    return convert(object);
  }
  if (object.is_none()) {
    return Nothing{};
  }
  if (is_list(object) && all_are<py::array>(object)) {
    return map_list(object, convert);
  }
  return hold(object);
}

Attribute to_attribute(py::handle object, StringPool& strings) {
  if (py::isinstance<py::int_>(object)) {
    return object.cast<int64_t>();
  }
  if (py::isinstance<py::float_>(object)) {
    return object.cast<double>();
  }
  if (py::isinstance<py::str>(object) || py::isinstance<py::bytes>(object)) {
    return encode(object);
  }
  if (py::isinstance<py::array>(object)) {
    return to_tensor(py::reinterpret_borrow<py::array>(object), strings);
  }
  if (py::isinstance<Program>(object)) {
    return std::shared_ptr<const Program>(object.cast<std::shared_ptr<Program>>());
  }
  if (is_list(object) && all_are<py::int_>(object)) {
    return map_list(object, [](py::handle item) { return item.cast<int64_t>(); });
  }
  if (is_list(object) && all_are<py::int_, py::float_>(object)) {
    return map_list(object, [](py::handle item) { return item.cast<double>(); });
  }
  if (is_list(object) && all_are<py::str, py::bytes>(object)) {
    return map_list(object, encode);
  }
  return hold(object);
}

py::object to_python(Value value, const std::shared_ptr<SpareBlocks>& spares) {
  if (Tensor* tensor = std::get_if<Tensor>(&value)) {
    return to_array(std::move(*tensor), spares);
  }
  if (Sequence* sequence = std::get_if<Sequence>(&value)) {
    py::list list;
    for (Tensor& element : *sequence) {
      list.append(to_array(std::move(element), spares));
    }
    return list;
  }
  if (const Opaque* opaque = std::get_if<Opaque>(&value)) {
    return py::reinterpret_borrow<py::object>(held(*opaque));
  }
  return py::none();
}

}  // namespace epkit
