#include "backend/cuda/device.h"

#include <algorithm>

#include "backend/cuda/handles.h"
#include "backend/cuda/utility.h"
#include "backend/gpu_placement.h"
#include "base/crypto.h"
#include "base/error.h"

namespace lockstep::cuda {

Gpu open_gpu(const BackendOptions& options) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    fail_input("no usable NVIDIA GPU ({}): check nvidia-smi, or use --device cpu",
               cudaGetErrorString(status));
  }
  const GpuPlacement place = place_on_gpu(options, count);
  Gpu gpu{.ordinal = place.ordinal, .sharers = place.sharers};
  check(cudaSetDevice(gpu.ordinal), "cannot open the GPU");
  if (gpu.sharers > 1) {
    check(cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync), "cannot open the GPU");
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, gpu.ordinal), "cannot open the GPU");
  gpu.name = properties.name;
  gpu.uuid = to_hex({properties.uuid.bytes, sizeof(properties.uuid.bytes)});
  gpu.pci_address = fmt::format("{:04x}:{:02x}:{:02x}.0", properties.pciDomainID,
                                properties.pciBusID, properties.pciDeviceID);
  gpu.generation = kernel_generation();
  gpu.multiprocessors =
      options.multiprocessors > 0 ? options.multiprocessors : properties.multiProcessorCount;
  if (gpu.generation == 0) {
    fail_input(
        "this lockstep has no kernels for the {}: build it with "
        "-DCMAKE_CUDA_ARCHITECTURES={}{}{} (80 or later), or use --device cpu",
        gpu.name, properties.major, properties.minor, properties.major == kHopper ? "a" : "");
  }
  return gpu;
}

bool has_faulted(cudaStream_t stream) {
  const cudaError_t status = cudaStreamQuery(stream);
  return status != cudaSuccess && status != cudaErrorNotReady;
}

double measure_read_bandwidth(cudaStream_t stream) {
  constexpr const char* kFailure = "cannot measure the GPU's bandwidth";
  constexpr int64_t kMiB = 1 << 20;
  constexpr int kRounds = 5;
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), kFailure);
  // Far more than L2 holds, and long enough to hide the launch.
  const int64_t bytes = std::clamp<int64_t>(free / 2 / kMiB, 256, 4096) * kMiB;
  const DeviceMemory memory = allocate_device(bytes, "measuring the bandwidth");
  check(cudaMemsetAsync(memory.get(), 0x5a, bytes, stream), kFailure);
  const Event start = make_event(cudaEventDefault);
  const Event end = make_event(cudaEventDefault);
  double best = 0;
  for (int round = 0; round < kRounds; ++round) {
    check(cudaEventRecord(start.get(), stream), kFailure);
    read_all(stream, memory.get(), bytes);
    check(cudaEventRecord(end.get(), stream), kFailure);
    check(cudaEventSynchronize(end.get()), kFailure);
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), kFailure);
    best = std::max(best, static_cast<double>(bytes) / milliseconds * 1000);
  }
  return best;
}

}  // namespace lockstep::cuda
