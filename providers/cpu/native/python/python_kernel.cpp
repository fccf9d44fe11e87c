// A step that calls a Python function, for operators on strings and maps.
#include "epkit/gil.h"
#include "python/convert.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// `function` takes the inputs and returns a sequence of outputs. It raises ValueError on bad input.
class PythonKernel final : public Kernel {
 public:
  explicit PythonKernel(const Setup& setup) : function_(setup.opaque("function")) {}

  void run(Call& call) const override {
    WithGil gil;
    py::list arguments;
    for (int index = 0; index < call.input_count(); ++index) {
      arguments.append(to_python(call.value(index)));
    }
    const py::list results = invoke(arguments);
    for (int index = 0; index < call.output_count(); ++index) {
      Value value = to_value(results[index], call.run.strings());
      own(value, call.run);
      call.set_output(index, std::move(value));
    }
  }

 private:
  py::list invoke(const py::tuple& arguments) const {
    try {
      return py::list(call_python(held(function_), arguments));
    } catch (py::error_already_set& error) {
      if (error.matches(PyExc_ValueError)) {
        fail(py::str(error.value()).cast<std::string>());
      }
      throw;
    }
  }

  // Copies a result, since the arrays that the function returned are freed after this call.
  static void own(Value& value, Run& run) {
    const auto copy = [&](Tensor& tensor) {
      Tensor owned = run.temporary(tensor.dtype(), tensor.shape());
      owned.copy_from(tensor);
      tensor = std::move(owned);
    };
    if (Tensor* tensor = std::get_if<Tensor>(&value)) {
      copy(*tensor);
    } else if (Sequence* sequence = std::get_if<Sequence>(&value)) {
      std::ranges::for_each(*sequence, copy);
    }
  }

  Opaque function_;
};

EPKIT_KERNEL(PythonKernel, "Python");

}  // namespace
}  // namespace epkit
