#pragma once

#include <cuda_runtime_api.h>

namespace lockstep::cuda {

// Lets a kernel be launched on the current GPU with up to so much dynamic shared memory. Its limit
// never falls, since a profiler launches the kernels of a graph anew.
[[nodiscard]] cudaError_t reserve_shared_memory(const void* kernel, int bytes);

}  // namespace lockstep::cuda
