// Profiled steps as the SDK's spans. All of it needs the GIL.
#pragma once

#include <unordered_map>
#include <vector>

#include "python/convert.h"
#include "runtime/recording.h"

namespace epkit {

// Building a span's types and shapes costs more than many a step does, and they rarely change
// between runs. So each step's last ones are kept.
class SpanMaker {
 public:
  // For each record, a copy of the span that labels its step, with the times and shapes filled in.
  py::list spans_of(const Recording& recording);

 private:
  struct Entry {
    std::vector<int64_t> signature;
    py::object tuple;

    py::object tuple_of(Recording::Signature wanted);
  };

  std::unordered_map<const Step*, std::pair<Entry, Entry>> entries_;
};

}  // namespace epkit
