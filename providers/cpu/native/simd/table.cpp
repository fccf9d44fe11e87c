// Compiled once per instruction set, which EPKIT_ISA names.
#include "simd/table.h"

#include "simd/elementwise.h"
#include "simd/gemm.h"
#include "simd/rows.h"
#include "simd/transpose.h"
#include "simd/window.h"

#define EPKIT_QUOTE_(isa) #isa
#define EPKIT_QUOTE(isa) EPKIT_QUOTE_(isa)
#define EPKIT_TABLE_(isa) isa##_table
#define EPKIT_TABLE(isa) EPKIT_TABLE_(isa)

namespace epkit::simd {

extern constinit const Table EPKIT_TABLE(EPKIT_ISA) = {
    .name = EPKIT_QUOTE(EPKIT_ISA),
    .lanes = kLanes,
    .panel_width = kTileVectors * kLanes,
    .tile_rows = kTileRows,
    .activate = activate,
    .arithmetic = arithmetic,
    .sum = sum,
    .softmax = softmax,
    .moments = moments,
    .normalize = normalize,
    .transpose = transpose,
    .gemm = gemm,
    .depthwise = window_row<Depthwise>,
    .max_pool = window_row<MaxPool>,
};

}  // namespace epkit::simd
