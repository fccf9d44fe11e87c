// Two-dimensional convolution as CUTLASS's implicit matrix product. All tensors are channels-last.

#include "tiles.cuh"
#include "window.cuh"
// CUTLASS's headers depend on the order in which they are included.
#include <cutlass/conv/kernel/default_conv2d_fprop.h>
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/threadblock/threadblock_swizzle.h>

using namespace epkit::tiles;
using cutlass::conv::Conv2dProblemSize;
using cutlass::layout::TensorNHWC;

// Only its main loop is used.
using Mma = cutlass::conv::kernel::DefaultConv2dFprop<
    Element, TensorNHWC, Element, TensorNHWC, Element, TensorNHWC, float, OperatorClass,
    cutlass::arch::Sm80, BlockShape, WarpShape, InstructionShape,
    cutlass::epilogue::thread::LinearCombination<Element, kAlignment, float, float>,
    cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, kStages,
    cutlass::arch::OpMultiplyAdd, cutlass::conv::IteratorAlgorithm::kOptimized,
    cutlass::conv::StrideSupport::kUnity, kAlignment, kAlignment>::Mma;

// Kept in shared memory: the iterators index their parameters by variables, which would move them
// from registers to slow local memory.
struct Shared {
  Storage<Mma> storage;
  Mma::IteratorA::Params image;
  Mma::IteratorB::Params filters;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    convolution(const Element* image, const Element* filters, i32 batch, i32 channels,
                i32 filter_count, Window down, Window across, Slices slices,
                Epilogue<ELEMENT> epilogue) {
  auto& shared = shared_memory<Shared>();
  const Conv2dProblemSize problem(batch, down.size, across.size, channels, filter_count, down.width,
                                  across.width, down.stops, across.stops, down.before,
                                  across.before, down.stride, across.stride, down.dilation,
                                  across.dilation, cutlass::conv::Mode::kCrossCorrelation);
  if (threadIdx.x == 0) {
    shared.image =
        Mma::IteratorA::getParams(problem, TensorNHWC::packed(problem.activation_extent()));
    shared.filters = Mma::IteratorB::Params(problem, TensorNHWC::packed(problem.filter_extent()));
  }
  __syncthreads();

  // The main loop goes through all the taps for kDepth channels, and then on to the next channels.
  const Tile tile(batch * problem.P * problem.Q, filter_count, slices);
  const i32 taps = problem.R * problem.S;
  const Span steps = tile.share_of_steps(taps * count_steps(channels));
  const i32 first_channel = steps.first / taps * kDepth;
  Mma::IteratorA image_tiles(shared.image, problem, image, threadIdx.x,
                             {tile.first_row, first_channel});
  Mma::IteratorB filter_tiles(shared.filters, problem, filters, threadIdx.x,
                              {first_channel, tile.first_column});
#pragma unroll 1
  for (i32 tap = 0; tap < steps.first % taps; ++tap) {
    image_tiles.advance();
    // This iterator advances from the last access of a tile, not from the first.
#pragma unroll
    for (int access = 0; access < Mma::IteratorB::ThreadMap::Iterations::kCount; ++access) {
      ++filter_tiles;
    }
    filter_tiles.advance();
  }

  Mma multiply(shared.storage.operands, threadIdx.x, warp_index(), threadIdx.x % kWarpSize);
  Mma::FragmentC sums;
  sums.clear();
  multiply(steps.count, sums, image_tiles, filter_tiles, sums);
  finish<Mma>(sums, shared.storage, tile, epilogue);
}
