#pragma once

namespace lockstep::preflight {

// What this build's kernels are compiled for, as in "sm_90a compute_80". Empty without CUDA.
const char* built_gpu_code();

}  // namespace lockstep::preflight
