#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/warp.cuh"

// Rounding to E4M3.
namespace lockstep::cuda {

// Rounds each product to nearest, and clamps it.
__device__ inline uint2 pack_fp8(const float (&values)[8], float factor = 1) {
  const auto four = [&](const float* of) {
    const float4 scaled{of[0] * factor, of[1] * factor, of[2] * factor, of[3] * factor};
    return __nv_fp8x4_e4m3(scaled).__x;
  };
  return {four(values), four(values + 4)};
}

// Rounds the values of each aligned group of kLanes so that the largest fills E4M3's range, and
// returns the group's scale. All of `lanes` call it.
template <int kLanes, int kRuns>
__device__ float round_group(const float (&values)[kRuns][8], uint2 (&codes)[kRuns],
                             unsigned lanes = kWholeWarp) {
  constexpr float kLargest = 448;
  float range = 1e-4F;  // The least, as in the model's reference code.
#pragma unroll
  for (int i = 0; i < 8 * kRuns; ++i) range = fmaxf(range, fabsf(values[i / 8][i % 8]));
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    range = fmaxf(range, __shfl_xor_sync(lanes, range, step));
  }
  const float factor = __fdividef(kLargest, range);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) codes[run] = pack_fp8(values[run], factor);
  return range * (1 / kLargest);
}

}  // namespace lockstep::cuda
