#include "backend/cuda/shared_memory.h"

#include <map>
#include <mutex>
#include <utility>

namespace lockstep::cuda {

cudaError_t reserve_shared_memory(const void* kernel, int bytes) {
  // Asking the driver would slow every launch outside a graph.
  static std::map<std::pair<int, const void*>, int> limits;
  static std::mutex mutex;
  int gpu = 0;
  cudaError_t status = cudaGetDevice(&gpu);
  const std::lock_guard lock(mutex);
  int& limit = limits.try_emplace({gpu, kernel}, -1).first->second;
  if (bytes <= limit) return status;
  const auto set = [&](cudaFuncAttribute attribute, int value) {
    if (status == cudaSuccess) status = cudaFuncSetAttribute(kernel, attribute, value);
  };
  set(cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  // A multiprocessor must drain before it changes its split of L1, so all kernels ask for the same.
  set(cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
  if (status == cudaSuccess) limit = bytes;
  return status;
}

}  // namespace lockstep::cuda
