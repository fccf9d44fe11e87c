// Compiled once per instruction set, which EPKIT_ISA names.
#include "simd/quantized_table.h"

#include "simd/integer_depthwise.h"
#include "simd/integer_gemm.h"
#include "simd/integer_outliers.h"
#include "simd/integer_winograd.h"
#include "simd/low_bit.h"
#include "simd/low_bit_dots.h"
#include "simd/quantize.h"

namespace epkit::simd::EPKIT_ISA {

extern constinit const QuantizedTable quantized_loops = {
    .integer_panel_width = kIntegerPanel,
    .integer_tile_rows = kGeneralTileRows,
    .general_form = kGeneralForm,
    .has_byte_forms = EPKIT_BYTE_FORMS,
    .weight_lift = kWeightLift,
    .low_bit_panel_width = kLowBitPanel,
    .integer_gemm = integer_gemm,
    .sum_rows = sum_rows,
    .integer_outliers = integer_outliers,
    .winograd_input = winograd_input,
    .winograd_gemm = winograd_gemm,
    .integer_depthwise = integer_depthwise,
    .integer_finish = integer_finish,
    .integer_operand = integer_operand,
    .split_outliers = split_outliers,
    .extend_range = extend_range,
    .quantize = quantize,
    .dequantize = dequantize,
    .add_bytes = add_bytes,
    .low_bit_gemv = low_bit_gemv,
    .round_row = round_row,
    .rounded_gemm = rounded_gemm,
    .low_bit_expand = low_bit_expand,
};

}  // namespace epkit::simd::EPKIT_ISA
