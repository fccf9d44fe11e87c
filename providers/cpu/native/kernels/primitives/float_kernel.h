#pragma once

#include "runtime/kernel.h"

namespace epkit {

// A kernel that computes in the type of its first input, float or double, as `Self::run_as<T>`.
template <class Self>
class FloatKernel : public Kernel {
 public:
  void run(Call& call) const final {
    dispatch(Floats{}, call.input(0).dtype(),
             [&]<class T>() { static_cast<const Self*>(this)->template run_as<T>(call); });
  }
};

}  // namespace epkit
