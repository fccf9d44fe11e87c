// Sums of floats along an axis that is not the last, as over the pixels of a channels-last image.
#pragma once

#include "kernels/primitives/axis.h"

namespace epkit {

// y[outer, inner] = sum(x[outer, :, inner]) / divisor, for an x that is not empty.
void sum_columns(Worker& worker, const float* x, const AroundAxis& sizes, int64_t divisor,
                 float* y);

}  // namespace epkit
