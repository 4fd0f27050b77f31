#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "backend/backend.h"

namespace lockstep::cuda {

struct Gpu {
  int ordinal = 0;
  std::string name;
  std::string uuid;
  std::string pci_address;
  int generation = 0;
  int multiprocessors = 0;
  int sharers = 1;  // This node's ranks that use it.
};

// Makes the rank's GPU current on this thread. Throws if there is none that this build can use.
Gpu open_gpu(const BackendOptions& options);

// Whether the stream's context has a sticky error, such as a kernel's illegal access.
bool has_faulted(cudaStream_t stream);

// In bytes a second, on the current GPU.
double measure_read_bandwidth(cudaStream_t stream);

}  // namespace lockstep::cuda
