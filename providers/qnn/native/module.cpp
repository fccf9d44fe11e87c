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

py::object decoded(const std::string& text) {
  return py::bytes(text).attr("decode")("utf-8", "replace");
}

template <typename Work>
auto without_gil(Work work) {
  const epkit::WithoutGil released;
  return work();
}

Quantization make_quantization(std::vector<float> scales, std::vector<int32_t> offsets,
                               std::optional<int32_t> axis, uint32_t bits) {
  if (scales.size() != offsets.size()) throw Failure("scales and offsets differ in number");
  return {std::move(scales), std::move(offsets), axis, bits, {}, {}};
}

Quantization make_blocks(std::vector<uint32_t> block_shape, py::handle parameters, uint32_t bits) {
  return {{}, {}, std::nullopt, bits, std::move(block_shape), bytes_of(parameters)};
}

std::shared_ptr<Tensor> make_tensor(std::string name, uint32_t role, uint32_t type,
                                    std::vector<uint32_t> shape, const Quantization* quantization,
                                    py::handle contents, uint32_t id) {
  auto tensor = std::make_shared<Tensor>(
      Tensor{std::move(name), static_cast<abi::Role>(role), type, std::move(shape),
             quantization ? *quantization : Quantization(), std::vector<abi::ScaleOffset>(),
             contents.is_none() ? Bytes() : bytes_of(contents), id});
  for (size_t index = 0; index < tensor->quantization.scales.size(); ++index) {
    tensor->pairs.push_back({quantization->scales[index], quantization->offsets[index]});
  }
  return tensor;
}

// A failure reaches Python with two arguments: the text, and QNN's status.
void register_failure(py::module_& module) {
  static py::handle type = py::exception<Failure>(module, "Failure").release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Failure& failure) {
      py::set_error(type, py::make_tuple(decoded(failure.what()), failure.status()));
    }
  });
}

py::list messages() {
  py::list taken;
  for (const auto& [level, text] : take_messages()) {
    taken.append(py::make_tuple(level, decoded(text)));
  }
  return taken;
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
  register_failure(module);
  module.def("take_messages", &messages);

  py::class_<Quantization>(module, "Quantization")
      .def(py::init(&make_quantization))
      .def_static("of_blocks", &make_blocks, py::keep_alive<0, 2>());

  py::class_<Tensor, std::shared_ptr<Tensor>>(module, "Tensor")
      .def(py::init(&make_tensor), py::keep_alive<1, 6>(), py::keep_alive<1, 7>())
      .def_readonly("id", &Tensor::id);

  py::class_<Operation>(module, "Operation")
      .def(py::init<std::string, std::string, Tensors, Tensors, decltype(Operation::scalars),
                    decltype(Operation::arrays)>());

  py::class_<GraphSettings>(module, "GraphSettings")
      .def(py::init<uint32_t, uint32_t, bool, bool, std::optional<uint32_t>>());

  py::class_<PowerClient>(module, "PowerClient")
      .def(py::init<const Backend&, uint32_t>())
      .def("set_clocks", &PowerClient::set_clocks)
      .def("set_control_latency", &PowerClient::set_control_latency)
      .def("set_polling", &PowerClient::set_polling)
      .def("abandon", &PowerClient::abandon);

  py::class_<GraphHandle>(module, "Graph")
      .def("close", &GraphHandle::close)
      .def_property_readonly("is_closed", [](const GraphHandle& handle) { return !handle.graph; })
      .def("binary",
           [](const GraphHandle& handle) {
             return py::bytes(without_gil([graph = handle.get()] { return graph->binary(); }));
           })
      .def("spill_fill_bytes",
           [](const GraphHandle& handle) {
             return without_gil([graph = handle.get()] { return graph->spill_fill_bytes(); });
           })
      .def("execute", [](const GraphHandle& handle, const py::list& inputs, const py::list& outputs,
                         uint32_t profiling) {
        std::vector<Bytes> sources = bytes_of_each(inputs, PyBUF_SIMPLE);
        std::vector<Bytes> targets = bytes_of_each(outputs, PyBUF_WRITABLE);
        return without_gil([&, graph = handle.get()] {
          return graph->execute(sources, targets, Profiling{profiling});
        });
      });

  // Never deleted: graphs refer to it, and a forked child must not free its parent's device.
  py::class_<Backend, std::unique_ptr<Backend, py::nodelete>>(module, "Backend")
      .def(py::init([](const std::string& path, uint32_t id, uint32_t log_level) {
        return without_gil([&] { return new Backend(path, id, log_level); });
      }))
      .def("open", [](Backend& backend, uint32_t soc) { without_gil([&] { backend.open(soc); }); })
      .def("chips",
           [](const Backend& backend) { return without_gil([&] { return backend.chips(); }); })
      .def("build_id", &Backend::build_id)
      .def("set_log_level", &Backend::set_log_level)
      .def("validate",
           [](const Backend& backend, const Operation& operation) {
             without_gil([&] { validate(backend, operation); });
           })
      .def("compile",
           [](const Backend& backend, const std::vector<Operation>& operations,
              const Tensors& inputs, const Tensors& outputs, const GraphSettings& settings) {
             return GraphHandle{without_gil([&] {
               return std::make_shared<Graph>(backend, operations, inputs, outputs, settings);
             })};
           })
      .def("restore", [](const Backend& backend, py::handle binary, const Tensors& inputs,
                         const Tensors& outputs, const GraphSettings& settings,
                         uint64_t spill_fill_bytes, const GraphHandle* leader) {
        Bytes bytes = bytes_of(binary);
        return GraphHandle{without_gil([&, first = leader ? leader->graph : nullptr] {
          return std::make_shared<Graph>(backend, bytes, inputs, outputs, settings,
                                         spill_fill_bytes, first.get());
        })};
      });
}

}  // namespace epkit_qnn
