#pragma once

#include "backend/cuda/gemm/work.cuh"

// The end of the streaming kernels, in which each warp of a block has had a part of k.
namespace lockstep::cuda {

// One warp's sums on their way to the others. Padding spreads wide ones over the banks. Narrow ones
// have none, since their kernel's blocks need the room.
template <int kWeightRows>
using WarpSums = float[kStreamingTileRows][kWeightRows + (kWeightRows > 16 ? 4 : 0)];

// The whole block calls it, with sums laid out as in mma_16x8x16. It adds them up in a fixed order,
// through `all`, and stores them from row `first_row` of the work on. A thread's column is its
// index modulo the item's columns, and `factors` has what that lacks: in a gated product, gate and
// up.
template <int kMostWarps, bool kGated, int kSums>
__device__ void store_totals(const float (&sums)[kSums], WarpSums<4 * kSums>* all,
                             const WorkList& list, const WorkItem& work, int first_row,
                             float2 factors = {1, 1}) {
  constexpr int kCols = (kGated ? 2 : 4) * kSums;
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    all[threadIdx.x / kWarpSize][lane() % 4 * 2 + i % 2][i / 2 * 8 + lane() / 4] = sums[i];
  }
  __syncthreads();
  const int col = threadIdx.x % kCols;
  if (work.first_col + col >= list.product_of(work).n) return;
#pragma unroll 1
  for (int row = threadIdx.x / kCols; row < work.rows; row += blockDim.x / kCols) {
    const auto total = [&](int weight_row) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kMostWarps; ++warp) {
        if (warp * kWarpSize < blockDim.x) sum += all[warp][row][weight_row];
      }
      return sum;
    };
    const float first = total(col) * factors.x;
    list.store(work, first_row + row, col,
               kGated ? list.gate(work, first, total(col + kCols) * factors.y) : first);
  }
}

}  // namespace lockstep::cuda
