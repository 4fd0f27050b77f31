#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace lockstep::cuda {

// For --inject-fault: a kernel that stores to no valid address once `*current_step`, which is in
// memory that the device can read, has reached `step`.
void launch_illegal_access(cudaStream_t stream, const int64_t* current_step, int64_t step);

}  // namespace lockstep::cuda
