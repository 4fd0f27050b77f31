#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace lockstep::cuda {

struct PlaneSpan {
  std::byte* pages = nullptr;
  int32_t page_bytes = 0;  // A multiple of 16, as is the offset.
  int32_t offset = 0;      // Within a host page.
};

// It travels as the kernel's argument, so no buffer has to outlive a launch.
struct CopyList {
  static constexpr int kCapacity = 320;

  const PlaneSpan* planes = nullptr;  // On the device.
  int32_t plane_count = 0;
  int32_t count = 0;
  bool to_host = false;
  std::byte* host_pages[kCapacity];  // Pinned.
  int32_t device_pages[kCapacity];
};

void copy_pages(cudaStream_t stream, const CopyList& list);

}  // namespace lockstep::cuda
