#include "backend/cuda/context.h"

#include "base/error.h"

namespace lockstep::cuda {

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail(ErrorKind::kSystem, "{}: {}", action, cudaGetErrorString(status));
}

}  // namespace lockstep::cuda
