// The product of a matrix with weights of a few bits, on CUTLASS's double-buffered main loop. The
// weights are decoded on their way from registers to shared memory.

#include "low_bit.cuh"
#include "matrices.cuh"
#include "tiles.cuh"
// CUTLASS's headers depend on the order in which they are included.
#include <cutlass/gemm/threadblock/default_mma.h>

using namespace epkit::tiles;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

// This main loop multiplies what is in shared memory as it is, so TF32 is rounded on the way there.
using Operand = conditional_t<TENSOR_CORES && !kIsHalf, cutlass::tfloat32_t, Element>;

using Core =
    cutlass::gemm::threadblock::DefaultMmaCore<BlockShape, WarpShape, InstructionShape, Operand,
                                               RowMajor, Operand, ColumnMajor, float, RowMajor,
                                               OperatorClass, 2, cutlass::arch::OpMultiplyAdd>;

using RowTiles = cutlass::transform::threadblock::PredicatedTileIterator<
    cutlass::MatrixShape<TILE, kDepth>, Element, RowMajor, 1, Core::IteratorThreadMapA, kAlignment>;

// Of each tile of weights, a thread has kAlignment in each of kColumns columns.
using Share = Core::IteratorThreadMapB;
constexpr int kColumns = Share::Iterations::kStrided;
static_assert(Share::Iterations::kContiguous == 1 && Share::kElementsPerAccess == kAlignment);

// What the main loop asks of an iterator. As in CUTLASS's own, the first tile is the short one.
struct WeightTiles {
  struct Fragment {
    Codes<ELEMENT, kAlignment> columns[kColumns];
    __device__ void clear() { *this = {}; }
  };

  const LowBitWeights<ELEMENT>& weights;
  int bits;
  i32 column, columns;
  i32 start, length, within;

  __device__ void load(Fragment& fragment) const {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const i32 own = column + i * Share::Delta::kStrided;
      if (within < length && own < columns) {
        fragment.columns[i] = weights.load<kAlignment>(own, start + within, bits);
      }
    }
  }

  __device__ void operator++() {
    start += length;
    length = kDepth;
  }

  __device__ void clear_mask(bool is_past_end) {
    if (is_past_end) columns = 0;
  }
};

struct Decode {
  int bits;

  __device__ auto operator()(const WeightTiles::Fragment& fragment) const {
    cutlass::Array<Operand, kColumns * kAlignment> decoded;
#pragma unroll
    for (int i = 0; i < kColumns * kAlignment; ++i) {
      decoded[i] = Operand(fragment.columns[i / kAlignment].weight(i % kAlignment, bits));
    }
    return decoded;
  }
};

using Round = cutlass::NumericArrayConverter<Operand, Element, RowTiles::Fragment::kElements>;
using Mma = cutlass::gemm::threadblock::MmaPipelined<BlockShape, RowTiles, Core::SmemIteratorA,
                                                     WeightTiles, Core::SmemIteratorB, float,
                                                     RowMajor, Core::MmaPolicy, Round, Decode>;

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_low_bit(Matrices<Element> left, const __grid_constant__ LowBitWeights<ELEMENT> weights,
                 i32 bits, i32 rows, i32 columns, i32 depth, Slices slices,
                 Epilogue<ELEMENT> epilogue) {
  auto& storage = shared_memory<Storage<Mma>>();
  const Tile tile(rows, columns, slices);
  const Span span = tile.share_of_depth(depth);
  RowTiles left_tiles(RowMajor(left.row_stride), left.data + span.first, {rows, span.count},
                      threadIdx.x, {tile.first_row, 0});
  const auto own = Share::initial_offset(threadIdx.x);
  const WeightTiles weight_tiles{weights,         bits,       tile.first_column + own.strided(),
                                 columns,         span.first, (span.count - 1) % kDepth + 1,
                                 own.contiguous()};

  Mma multiply(storage.operands, threadIdx.x, warp_index(), threadIdx.x % kWarpSize, Round(),
               Decode{bits});
  Mma::FragmentC sums;
  sums.clear();
  multiply(count_steps(span.count), sums, left_tiles, weight_tiles, sums);
  finish<Mma>(sums, storage, tile, epilogue);
}
