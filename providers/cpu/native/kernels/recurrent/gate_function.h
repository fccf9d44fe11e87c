// The activations that a recurrent layer may name.
#pragma once

#include "runtime/setup.h"

namespace epkit {

struct GateFunction {
  enum class Kind {
    kSigmoid,
    kTanh,
    kRelu,
    kAffine,
    kLeakyRelu,
    kThresholdedRelu,
    kScaledTanh,
    kHardSigmoid,
    kElu,
    kSoftsign,
    kSoftplus,
  };

  // `y` may be `x`.
  void apply(const float* x, float* y, int64_t count) const;
  void apply(const double* x, double* y, int64_t count) const;

  Kind kind;
  double alpha = 0, beta = 0;
};

// The functions of each direction in turn. `defaults` are those of one direction.
std::vector<GateFunction> read_gate_functions(const Setup& setup, int directions,
                                              const std::vector<std::string>& defaults);

}  // namespace epkit
