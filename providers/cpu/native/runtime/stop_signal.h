// How a run learns that it should stop.
#pragma once

#include <atomic>
#include <cstdint>

#include "runtime/function_ref.h"

namespace epkit {

class StopSignal {
 public:
  // Either may be null.
  StopSignal(const char* cancel_flag, const FunctionRef<bool()>* interrupted);

  // Asks `interrupted` a few times a second. Only for the thread that started the run.
  void look_for_interrupt();

  // For any thread.
  void throw_if_raised() const;

 private:
  const char* cancel_flag_;
  const FunctionRef<bool()>* interrupted_;
  int64_t next_look_ns_;
  std::atomic<bool> was_interrupted_ = false;
};

}  // namespace epkit
