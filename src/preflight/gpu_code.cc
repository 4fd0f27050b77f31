// A unit of its own, so that builds with and without CUDA share the rest of the library.
#include "preflight/gpu_code.h"

namespace lockstep::preflight {

const char* built_gpu_code() {
  return LOCKSTEP_GPU_CODE;
}

}  // namespace lockstep::preflight
