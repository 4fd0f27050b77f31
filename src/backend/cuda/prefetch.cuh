#pragma once

#include "backend/cuda/warp.cuh"

namespace lockstep::cuda {

inline constexpr int kMemoryBytesPerCycle = 1400;  // A little under what an H100's delivers.

// Starts pulling a multiple of 16 aligned bytes into L2. It is only a hint, so it may come before
// enter_op() whatever the data. Before Hopper it does nothing. As a rule these bytes are the
// first to be evicted, or they would push out what every layer needs, such as page tables.
__device__ inline void prefetch([[maybe_unused]] const void* data, [[maybe_unused]] int bytes,
                                [[maybe_unused]] L2Hint reuse = L2Hint::kEvictFirst) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(data),
               "r"(bytes), "l"(static_cast<uint64_t>(reuse)));
#endif
}

// The same for the line at one address, on any GPU.
__device__ inline void prefetch_line(const void* data) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}

}  // namespace lockstep::cuda
