// The types and shapes of profiled steps, as Python tuples. All of it needs the GIL.
#pragma once

#include <unordered_map>

#include "python/convert.h"
#include "runtime/run.h"

namespace epkit {

// Building the tuples costs more than many a step does, and shapes rarely change between runs. So
// each step's last ones are kept.
class SignatureCache {
 public:
  // The step's inputs and its outputs.
  std::pair<py::object, py::object> tuples_of(const StepRecord& record);

 private:
  struct Entry {
    StepRecord::Signature signature;
    py::object tuple;

    py::object tuple_of(const StepRecord::Signature& wanted);
  };

  std::unordered_map<const Step*, std::pair<Entry, Entry>> entries_;
};

}  // namespace epkit
