// Compiled once per instruction set, which EPKIT_ISA names.
#include "simd/table.h"

#include "simd/column_softmax.h"
#include "simd/depthwise.h"
#include "simd/elementary.h"
#include "simd/elementwise.h"
#include "simd/few_vectors.h"
#include "simd/folds.h"
#include "simd/gemm.h"
#include "simd/gemv.h"
#include "simd/halves.h"
#include "simd/rows.h"
#include "simd/stored.h"
#include "simd/transpose.h"
#include "simd/window.h"
#include "simd/winograd.h"

#define EPKIT_QUOTE_(isa) #isa
#define EPKIT_QUOTE(isa) EPKIT_QUOTE_(isa)

namespace epkit::simd {

namespace EPKIT_ISA {
extern const QuantizedTable quantized_loops;
}

extern constinit const Table EPKIT_TABLE(EPKIT_ISA) = {
    .name = EPKIT_QUOTE(EPKIT_ISA),
    .lanes = kLanes,
    .panel_width = kTileVectors * kLanes,
    .tile_rows = kTileRows,
    .quantized = &EPKIT_ISA::quantized_loops,
    .activate = activate,
    .elementary = elementary,
    .exponential_unit = exponential_unit,
    .from_float16 = from_float16,
    .to_float16 = to_float16,
    .read_stored = read_stored,
    .arithmetic = arithmetic,
    .blend = blend,
    .sum = sum,
    .fold = fold,
    .largest_magnitude = largest_magnitude,
    .softmax = softmax,
    .moments = moments,
    .normalize = normalize,
    .copy_rows = copy_rows,
    .transpose = transpose,
    .gemm = gemm<ByRows<Floats>>,
    .gemm_narrow = gemm_narrow,
    .matrix_times_vector = matrix_times_vector,
    .vector_times_matrix = vector_times_matrix,
    .matrix_times_vectors = matrix_times_vectors,
    .vectors_times_matrix = vectors_times_matrix,
    .depthwise = depthwise,
    .max_pool = window_row<MaxPool>,
    .winograd2 = kWinograd<2>,
    .winograd4 = kWinograd<4>,
    .winograd_line = kWinograd<4, 1>,
    .depthwise_row = depthwise_row,
    .softmax_columns = softmax_columns,
    .gemm_row = gemm_row,
};

}  // namespace epkit::simd
