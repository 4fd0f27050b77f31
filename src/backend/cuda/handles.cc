#include "backend/cuda/handles.h"

#include "backend/cuda/context.h"
#include "base/error.h"
#include "base/units.h"

namespace lockstep::cuda {

DeviceMemory allocate_device(int64_t bytes, std::string_view purpose) {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "cannot ask for the GPU's free memory");
  void* memory = nullptr;
  // What cannot fit is not asked for. The rest can still fail, if another process is quicker.
  const cudaError_t status =
      static_cast<size_t>(bytes) > free ? cudaErrorMemoryAllocation : cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail(ErrorKind::kSystem,
         "out of GPU memory: {} needs {}, and {} of {} is free; stop other programs on this GPU, "
         "lower the batch or cache size, or use more GPUs",
         purpose, format_bytes(bytes), format_bytes(free), format_bytes(total));
  }
  check(status, "cannot allocate GPU memory");
  return DeviceMemory(static_cast<std::byte*>(memory));
}

PinnedMemory allocate_pinned(int64_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), "cannot allocate pinned host memory");
  return PinnedMemory(static_cast<std::byte*>(memory));
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cannot create a CUDA stream");
  return Stream(stream);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "cannot create a CUDA event");
  return Event(event);
}

}  // namespace lockstep::cuda
