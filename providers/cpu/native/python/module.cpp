// The Python bindings of the executor. _native.pyi documents them.
#include <optional>

#include "epkit/gil.h"
#include "kernels/primitives/precision.h"
#include "platform/cgroups.h"
#include "python/convert.h"
#include "python/saving.h"
#include "python/spans.h"
#include "runtime/program.h"
#include "runtime/subnormals.h"
#include "runtime/team.h"
#include "simd/dispatch.h"

namespace epkit {
namespace {

struct Workspace {
  Workspace(int threads, bool keep_memory, bool flush_subnormals)
      : threads(threads), keep_memory(keep_memory), flush_subnormals(flush_subnormals) {}

  void free_idle_memory() {
    arenas.clear();
    *spares = {};
  }

  int threads;
  bool keep_memory;
  bool flush_subnormals;
  ArenaPool arenas;
  const std::shared_ptr<SpareBlocks> spares = std::make_shared<SpareBlocks>();
  SpanMaker spans;
};

// Runs `body`, turning a fault into the SDK's exception. `invalid` names the one for bad values.
template <class Body>
auto translating_faults(const char* invalid, Body body) {
  try {
    return body();
  } catch (const Fault& fault) {
    const char* name = fault.kind == Fault::Kind::kOutOfMemory ? "OutOfMemory"
                       : fault.kind == Fault::Kind::kCancelled ? "Cancelled"
                                                               : invalid;
    const py::object type = py::module_::import("epkit.sdk").attr(name);
    const py::object node = fault.node.empty() ? py::object(py::none()) : decode(fault.node);
    py::set_error(type, type(decode(fault.what()), py::arg("node") = node));
    throw py::error_already_set();
  }
}

// An operand is given as a slot, a constant array or None.
Operand slot_operand(py::handle operand) {
  return {.slot = py::isinstance<py::int_>(operand) ? operand.cast<int>() : kAbsent};
}

std::optional<Tensor> constant_operand(Program& program, py::handle operand) {
  if (!py::isinstance<py::array>(operand)) {
    return std::nullopt;
  }
  return as_tensor(to_value(operand, program.strings()));
}

py::object add_step(Program& program, Step step, const std::string& kernel,
                    const py::dict& attributes, const py::list& inputs, py::handle packed) {
  std::vector<std::pair<std::string, Attribute>> converted;
  for (const auto& [name, attribute] : attributes) {
    converted.emplace_back(name.cast<std::string>(), to_attribute(attribute, program.strings()));
  }
  std::vector<std::optional<Tensor>> constants(inputs.size());
  std::vector<const Tensor*> pointers;
  for (size_t index = 0; index < inputs.size(); ++index) {
    constants[index] = constant_operand(program, inputs[index]);
    pointers.push_back(constants[index] ? &*constants[index] : nullptr);
  }
  Setup setup(kernel, std::move(converted), pointers, static_cast<int>(step.outputs.size()));
  py::object recorded = py::none();
  step.kernel = create_kernel_with_tape(setup, packed, recorded);
  for (int index = 0; index < setup.input_count(); ++index) {
    Operand& operand = step.inputs.emplace_back(slot_operand(inputs[index]));
    if (constants[index] && !setup.consumed(index)) {
      operand.constant = program.keep(*constants[index], hold(inputs[index]));
    }
  }
  program.add(std::move(step));
  return recorded;
}

py::object add(Program& program, const std::string& kernel, const py::dict& attributes,
               const py::list& inputs, int output_count, const py::bytes& node, py::handle label,
               py::handle packed) {
  return translating_faults("InvalidModel", [&] {
    Step step;
    step.outputs.resize(output_count);
    step.node = node;
    step.label = hold(label);
    try {
      return add_step(program, std::move(step), kernel, attributes, inputs, packed);
    } catch (...) {
      rethrow_at_node(node);
    }
  });
}

void finish(Program& program, const py::list& outputs, bool nested) {
  translating_faults("InvalidModel", [&] {
    std::vector<Operand> operands;
    for (py::handle output : outputs) {
      Operand& operand = operands.emplace_back(slot_operand(output));
      if (const std::optional<Tensor> constant = constant_operand(program, output)) {
        operand.constant = program.keep(*constant, hold(output));
      }
    }
    program.finish(std::move(operands), nested);
  });
}

// Gives the arrays, by the program's output. Null where there is none.
std::vector<py::object> read_destinations(const Program& program, const py::tuple& inputs,
                                          py::handle buffers, Run& run) {
  std::vector<py::object> arrays(program.output_count());
  run.destinations.resize(program.output_count());
  for (py::handle output : buffers) {
    const py::array array = buffers[output].cast<py::array>();
    const Tensor tensor = as_tensor(to_value(array, run.strings()));
    require(array.writeable() && tensor.raw() == array.data(),
            "a buffer for an output must be writable, aligned and contiguous");
    arrays.at(output.cast<size_t>()) = array;
    run.destinations[output.cast<size_t>()].tensor = tensor;
  }
  for (const InPlaceOutput& each : program.in_place_outputs()) {
    run.destinations[each.output].is_input = arrays[each.output].is(inputs[each.input]);
  }
  return arrays;
}

// Copies the value there, unless it was written there. False if it does not fit.
bool deliver(const Value& value, const Tensor& destination) {
  const Tensor* tensor = std::get_if<Tensor>(&value);
  if (!tensor || tensor->dtype() != destination.dtype() || tensor->shape() != destination.shape()) {
    return false;
  }
  destination.copy_from(*tensor);
  return true;
}

py::list execute(const Program& program, Workspace& workspace, Run& run, const py::tuple& inputs,
                 py::handle buffers) {
  std::vector<py::object> bound;
  if (!buffers.is_none()) {
    bound = read_destinations(program, inputs, buffers, run);
  }
  std::vector<Value> values;
  values.reserve(program.slot_count());
  for (py::handle input : inputs) {
    values.push_back(to_value(input, run.strings()));
  }
  {
    WithoutGil released;
    const SubnormalScope mode(workspace.flush_subnormals ? SubnormalScope::kFlush
                                                         : SubnormalScope::current());
    values = program.execute(run, std::move(values));
  }
  py::list outputs(values.size());
  for (size_t index = 0; index < values.size(); ++index) {
    const bool is_bound = !bound.empty() && deliver(values[index], run.destinations[index].tensor);
    outputs[index] =
        is_bound ? bound[index] : to_python(std::move(values[index]), workspace.spares);
  }
  return outputs;
}

py::list run(const Program& program, Workspace& workspace, const py::tuple& inputs,
             py::handle cancel_flag, py::handle recorder, py::handle buffers) {
  // Python's signal handlers run when we poll. An exception from one is raised instead of the
  // fault.
  std::optional<py::error_already_set> interruption;
  const SubnormalScope::Mode callers_mode = SubnormalScope::current();
  const auto check_signals = [&] {
    const SubnormalScope mode(callers_mode);
    WithGil gil;
    if (PyErr_CheckSignals() != 0) {
      interruption.emplace();
    }
    return interruption.has_value();
  };
  const FunctionRef<bool()> interrupted = check_signals;
  const char* flag = PyByteArray_Check(cancel_flag.ptr()) ? PyByteArray_AsString(cancel_flag.ptr())
                                                          : PyBytes_AsString(cancel_flag.ptr());
  if (!flag) {
    throw py::error_already_set();
  }
  return translating_faults("InvalidInput", [&] {
    // After a failure the arena is not returned to the pool, which frees all that the run
    // allocated.
    std::unique_ptr<Arena> arena = workspace.arenas.borrow();
    SpareBlocks spares = workspace.spares->lend();
    Recording recording;
    ThreadPool& pool = process_pool();
    Team team(pool);
    const int threads =
        workspace.threads > 0 ? std::min(workspace.threads, pool.size()) : pool.size();
    Run run(*arena, spares, team,
            {threads, flag, &interrupted, recorder.is_none() ? nullptr : &recording});
    try {
      py::list outputs = execute(program, workspace, run, inputs, buffers);
      if (run.recording()) {
        const py::tuple arguments =
            py::make_tuple(workspace.spans.spans_of(recording), recording.dropped());
        call_python(recorder, arguments);
      }
      if (workspace.keep_memory) {
        workspace.arenas.give_back(std::move(arena));
        workspace.spares->take_back(std::move(spares));
      }
      return outputs;
    } catch (const Fault&) {
      if (interruption) {
        throw *interruption;
      }
      throw;
    }
  });
}

py::list in_place_outputs(const Program& program) {
  py::list list;
  for (const InPlaceOutput& each : program.in_place_outputs()) {
    list.append(py::make_tuple(each.output, each.input, each.append_only));
  }
  return list;
}

py::list to_list(const std::vector<std::string>& texts) {
  py::list list;
  for (const std::string& text : texts) {
    list.append(text);
  }
  return list;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::class_<Workspace>(module, "Workspace")
      .def(py::init<int, bool, bool>())
      .def("trim", &Workspace::free_idle_memory)
      .def("close", &Workspace::free_idle_memory);

  py::class_<Program, std::shared_ptr<Program>>(module, "Program")
      .def(py::init<int>())
      .def("add", add)
      .def("finish", finish)
      .def("output_count", &Program::output_count)
      .def("in_place_outputs", in_place_outputs)
      .def("run", run);

  module.attr("MAX_RANK") = kMaxRank;
  module.attr("MIN_BFLOAT16_DEPTH") = kMinBfloat16Depth;
  module.def("build_id", [] { return py::bytes(build_id()); });
  module.def("kernel_names", [] { return to_list(kernel_names()); });
  module.def("pool_size", [] { return process_pool().size(); });
  module.def("instruction_sets", [] { return to_list(simd::usable_instruction_sets()); });
  module.def("select_instruction_set", simd::select_instruction_set);
  module.def("has_bfloat16", [] { return simd::bfloat16_table() != nullptr; });
  module.def("has_fast_bfloat16", simd::has_fast_bfloat16);
  module.def("cgroup_limits", [](const std::string& membership, const std::string& mount) {
    const auto limits = platform::read_cgroup_limits(membership, mount);
    return py::make_tuple(limits.cpus, limits.memory);
  });
}

}  // namespace epkit
