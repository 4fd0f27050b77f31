#pragma once

#include "backend/cuda/warp.cuh"

namespace lockstep::cuda {

// Numbers the threads of a block that `take` a place, in order, from `next` on. All call it, and
// for all `next` then lies past the last.
template <int kThreads>
__device__ int take_place(bool takes, int& next) {
  __shared__ int of_warp[kThreads / kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  const unsigned takers = __ballot_sync(kWholeWarp, takes);
  if (threadIdx.x % kWarpSize == 0) of_warp[warp] = __popc(takers);
  __syncthreads();
  int place = next + __popc(takers & ((1U << threadIdx.x % kWarpSize) - 1));
  for (int w = 0; w < kThreads / kWarpSize; ++w) {
    place += w < warp ? of_warp[w] : 0;
    next += of_warp[w];
  }
  __syncthreads();
  return place;
}

}  // namespace lockstep::cuda
