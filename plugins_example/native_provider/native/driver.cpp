// Plays the part of a vendor's library: memory that Python cannot see into, kernels, a timer and a
// log. The "chip" is the host's processor.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <string>
#include <vector>

#include "epkit/gil.h"

namespace py = pybind11;

namespace {

using HostArray = py::array_t<float, py::array::c_style>;

std::atomic<int64_t> floats_in_use = 0;

class Buffer {
 public:
  explicit Buffer(size_t count) : floats(count) { floats_in_use += count; }
  Buffer(const Buffer&) = delete;
  ~Buffer() { floats_in_use -= floats.size(); }

  std::vector<float> floats;
};

void check_size(const Buffer& buffer, size_t count) {
  if (buffer.floats.size() != count) {
    throw std::invalid_argument("the sizes of two tensors differ");
  }
}

int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

using Kernel = float (*)(float, float);

Kernel kernel_named(const std::string& name) {
  if (name == "Add") {
    return [](float a, float b) { return a + b; };
  }
  if (name == "Relu") {
    return [](float x, float) { return std::max(x, 0.0f); };
  }
  if (name == "Gelu") {
    return [](float x, float) -> float { return x * std::erfc(-x * M_SQRT1_2) / 2; };
  }
  throw std::invalid_argument("no kernel named " + name);
}

// One session's queue of work on the chip.
class Queue {
 public:
  void set_timing(bool on) { timing_ = on; }

  // Gives (start, duration) while timing is on, else None.
  py::object launch(const std::string& kernel, const Buffer& a, const Buffer& b, Buffer& y) {
    check_size(a, y.floats.size());
    check_size(b, y.floats.size());
    const Kernel compute = kernel_named(kernel);
    const bool timed = timing_;
    const int64_t start = timed ? now_ns() : 0;
    {
      const epkit::WithoutGil let_other_threads_run;
      std::ranges::transform(a.floats, b.floats, y.floats.begin(), compute);
    }
    return timed ? py::object(py::make_tuple(start, now_ns() - start)) : py::none();
  }

 private:
  std::atomic<bool> timing_ = false;
};

}  // namespace

PYBIND11_MODULE(_driver, module) {
  // Like many vendors' libraries, this one has a single log callback, and None turns it off.
  module.attr("log_callback") = py::none();

  py::class_<Buffer>(module, "Buffer")
      .def(py::init([driver = py::handle(module)](size_t count) {
        if (const py::object log = driver.attr("log_callback"); !log.is_none()) {
          log("allocating " + std::to_string(count) + " floats");
        }
        return std::make_unique<Buffer>(count);
      }))
      .def("write",
           [](Buffer& buffer, const HostArray& source) {
             check_size(buffer, source.size());
             std::copy_n(source.data(), source.size(), buffer.floats.begin());
           })
      .def("read", [](const Buffer& buffer, HostArray target) {
        check_size(buffer, target.size());
        std::ranges::copy(buffer.floats, target.mutable_data());
      });

  py::class_<Queue>(module, "Queue")
      .def(py::init())
      .def("set_timing", &Queue::set_timing)
      .def("launch", &Queue::launch);

  module.def("floats_in_use", [] { return floats_in_use.load(); });
}
