// The Python module. src/epkit_qnn/_native.pyi gives its signatures.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "epkit/gil.h"
#include "graph.h"
#include "log.h"

namespace py = pybind11;

namespace epkit_qnn {
namespace {

// The caller must keep `object` alive for as long as the bytes are used.
Bytes bytes_of(py::handle object, int flags = PyBUF_SIMPLE) {
  Py_buffer view;
  if (PyObject_GetBuffer(object.ptr(), &view, flags) != 0) throw py::error_already_set();
  Bytes bytes(static_cast<std::byte*>(view.buf), view.len);
  PyBuffer_Release(&view);
  return bytes;
}

std::vector<Bytes> bytes_of_each(const py::list& objects, int flags) {
  std::vector<Bytes> each;
  for (py::handle object : objects) {
    each.push_back(bytes_of(object, flags));
  }
  return each;
}

template <typename Work>
auto without_gil(Work work) {
  const epkit::WithoutGil released;
  return work();
}

std::shared_ptr<Tensor> make_tensor(std::string name, uint32_t role, uint32_t type,
                                    std::vector<uint32_t> shape,
                                    const std::vector<std::pair<float, int32_t>>& scales,
                                    std::optional<int32_t> axis, py::handle contents, uint32_t id) {
  auto tensor = std::make_shared<Tensor>(Tensor{std::move(name), static_cast<abi::Role>(role), type,
                                                std::move(shape), std::vector<abi::ScaleOffset>(),
                                                axis, Bytes(), id});
  for (auto [scale, offset] : scales) {
    tensor->scales.push_back({scale, offset});
  }
  if (!contents.is_none()) tensor->contents = bytes_of(contents);
  return tensor;
}

py::list messages() {
  py::list decoded;
  for (const auto& [level, text] : take_messages()) {
    decoded.append(py::make_tuple(level, py::bytes(text).attr("decode")("utf-8", "replace")));
  }
  return decoded;
}

// Freeing a graph blocks while another is being compiled, so close() releases the GIL.
struct GraphHandle {
  std::shared_ptr<Graph> graph;

  std::shared_ptr<Graph> get() const {
    if (!graph) throw Failure("the graph is closed");
    return graph;
  }

  void close() {
    std::shared_ptr<Graph> closing = std::move(graph);
    without_gil([&] { closing = nullptr; });
  }
};

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::register_exception<Failure>(module, "Failure");
  module.def("take_messages", &messages);

  py::class_<Tensor, std::shared_ptr<Tensor>>(module, "Tensor")
      .def(py::init(&make_tensor), py::keep_alive<1, 8>())
      .def_readonly("id", &Tensor::id);

  py::class_<Operation>(module, "Operation")
      .def(py::init<std::string, std::string, Tensors, Tensors, decltype(Operation::scalars),
                    decltype(Operation::arrays)>());

  py::class_<PowerVote>(module, "PowerVote");

  py::class_<GraphHandle>(module, "Graph")
      .def("close", &GraphHandle::close)
      .def("binary",
           [](const GraphHandle& handle) {
             return py::bytes(without_gil([graph = handle.get()] { return graph->binary(); }));
           })
      .def("execute", [](const GraphHandle& handle, const py::list& inputs, const py::list& outputs,
                         uint32_t profile_level) {
        std::vector<Bytes> sources = bytes_of_each(inputs, PyBUF_SIMPLE);
        std::vector<Bytes> targets = bytes_of_each(outputs, PyBUF_WRITABLE);
        return without_gil(
            [&, graph = handle.get()] { return graph->execute(sources, targets, profile_level); });
      });

  // Never deleted: graphs refer to it, and a forked child must not free its parent's device.
  py::class_<Backend, std::unique_ptr<Backend, py::nodelete>>(module, "Backend")
      .def(py::init([](const std::string& path, uint32_t id, uint32_t soc, uint32_t log_level) {
        return without_gil([&] { return new Backend(path, id, soc, log_level); });
      }))
      .def("build_id", &Backend::build_id)
      .def("set_log_level", &Backend::set_log_level)
      .def("vote",
           [](const Backend& backend, uint32_t corner, uint32_t sleep_latency_us, bool scaling) {
             return std::make_unique<PowerVote>(backend, corner, sleep_latency_us, scaling);
           })
      .def("validate",
           [](const Backend& backend, const Operation& operation) {
             return without_gil([&] { return validate(backend, operation); });
           })
      .def("compile",
           [](const Backend& backend, const std::vector<Operation>& operations,
              const Tensors& inputs, const Tensors& outputs, uint32_t level, uint32_t vtcm_mb) {
             return GraphHandle{without_gil([&] {
               return std::make_shared<Graph>(backend, operations, inputs, outputs, level, vtcm_mb);
             })};
           })
      .def("restore", [](const Backend& backend, py::handle binary, const Tensors& inputs,
                         const Tensors& outputs) {
        Bytes bytes = bytes_of(binary);
        return GraphHandle{
            without_gil([&] { return std::make_shared<Graph>(backend, bytes, inputs, outputs); })};
      });
}

}  // namespace epkit_qnn
