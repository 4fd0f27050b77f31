#include "backend/cuda/illegal_access.h"

#include "backend/cuda/context.h"

namespace lockstep::cuda {
namespace {

__global__ void store_from_step(const volatile int64_t* current_step, int64_t step, int* nowhere) {
  if (*current_step >= step) *nowhere = 1;
}

}  // namespace

void launch_illegal_access(cudaStream_t stream, const int64_t* current_step, int64_t step) {
  store_from_step<<<1, 1, 0, stream>>>(current_step, step, nullptr);
  check(cudaGetLastError(), "cannot launch a kernel");
}

}  // namespace lockstep::cuda
