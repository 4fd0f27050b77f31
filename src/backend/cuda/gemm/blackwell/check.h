#pragma once

#include <string>

#include "backend/cuda/device.h"
#include "backend/cuda/gemm/blackwell/kernel.h"

namespace lockstep::cuda {

// Runs a layer of random experts through `kernel` and through the portable kernel. Returns why the
// first must not be used, or nothing. Throws only if the GPU is of no more use to this process.
std::string check_fp4_kernel(const Fp4Kernel& kernel, const Gpu& gpu, cudaStream_t stream);

}  // namespace lockstep::cuda
