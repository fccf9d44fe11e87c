// Batched products of a matrix with the transpose of another, on CUTLASS's pipelined main loop.

#include "matrices.cuh"
#include "tiles.cuh"
// CUTLASS's headers depend on the order in which they are included.
#include <cutlass/gemm/threadblock/default_mma.h>

using namespace epkit::tiles;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using Mma = cutlass::gemm::threadblock::DefaultMma<
    Element, RowMajor, kAlignment, Element, ColumnMajor, kAlignment, float, RowMajor, OperatorClass,
    cutlass::arch::Sm80, BlockShape, WarpShape, InstructionShape, kStages,
    cutlass::arch::OpMultiplyAdd>::ThreadblockMma;

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm(Matrices<Element> left, Matrices<Element> right, i32 rows, i32 columns, i32 depth,
         Slices slices, Epilogue<ELEMENT> epilogue) {
  auto& storage = shared_memory<Storage<Mma>>();
  const Tile tile(rows, columns, slices);
  const Span span = tile.share_of_depth(depth);
  Mma::IteratorA left_tiles(RowMajor(left.row_stride), left.row(tile.batch, 0) + span.first,
                            {rows, span.count}, threadIdx.x, {tile.first_row, 0});
  Mma::IteratorB right_tiles(ColumnMajor(right.row_stride), right.row(tile.batch, 0) + span.first,
                             {span.count, columns}, threadIdx.x, {0, tile.first_column});

  Mma multiply(storage.operands, threadIdx.x, warp_index(), threadIdx.x % kWarpSize);
  Mma::FragmentC sums;
  sums.clear();
  multiply(count_steps(span.count), sums, left_tiles, right_tiles, sums);
  finish<Mma>(sums, storage, tile, epilogue);
}
