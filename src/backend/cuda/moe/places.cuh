#pragma once

#include <cstdint>

namespace lockstep::cuda {

// Whether a row chose any of this rank's experts. `places` is as in ExpertGrouping.
__device__ inline bool has_place(const int32_t* places, int top_k, int64_t row) {
  int32_t largest = -1;
#pragma unroll 8
  for (int j = 0; j < top_k; ++j) largest = max(largest, places[row * top_k + j]);
  return largest >= 0;
}

}  // namespace lockstep::cuda
