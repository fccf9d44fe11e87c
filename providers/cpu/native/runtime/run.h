// The resources of one run: memory, threads, and the signal to stop.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "runtime/recording.h"
#include "runtime/value.h"
#include "runtime/worker.h"

namespace epkit {

// The caller's memory for one of the program's outputs.
struct Destination {
  Tensor tensor;  // Of no type if the caller gave none.
  bool is_input = false;
};

// Only the run's own thread may use it: make tensors before going parallel, never inside a task.
class Run final : public Worker {
 public:
  struct Options {
    int threads = 1;  // At most.
    const char* cancel_flag = nullptr;
    const FunctionRef<bool()>* interrupted = nullptr;  // Asked a few times a second.
    Recording* recording = nullptr;
  };

  Run(Arena& arena, SpareBlocks& spares, Team& team, const Options& options)
      : Worker(arena, stop_signal_, team, options.threads),
        stop_signal_(options.cancel_flag, options.interrupted),
        spares_(spares),
        recording_(options.recording) {}

  StringPool& strings() { return strings_; }
  Tensor temporary(DType dtype, const Shape& shape) const { return {&arena_, dtype, shape}; }
  Tensor result(DType dtype, const Shape& shape) const { return {spares_, dtype, shape}; }

  // By the program's output, or empty.
  std::vector<Destination> destinations;

  // Null unless kernels are being profiled.
  Recording* recording() const { return recording_; }
  Recording* exchange_recording(Recording* other) { return std::exchange(recording_, other); }

 private:
  StopSignal stop_signal_;
  SpareBlocks& spares_;
  Recording* recording_;
  StringPool strings_;
};

}  // namespace epkit
