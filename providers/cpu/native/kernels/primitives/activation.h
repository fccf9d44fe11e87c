// Activations as attributes: of the kernels that apply one, and of those that have absorbed one.
#pragma once

#include "runtime/setup.h"
#include "simd/table.h"

namespace epkit {

// From the attributes `activation`, `activation_alpha` and `activation_beta`.
inline simd::Activation read_activation(const Setup& setup) {
  return {setup.choice<simd::Activation::Kind>(
              "activation", {"None", "Clip", "LeakyRelu", "HardSigmoid", "HardSwish", "Sigmoid",
                             "Swish", "Tanh", "Gelu", "GeluTanh", "Erf", "Exp", "Sqrt"}),
          static_cast<float>(setup.real("activation_alpha")),
          static_cast<float>(setup.real("activation_beta"))};
}

}  // namespace epkit
