#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <type_traits>

// Owners of what the CUDA runtime hands out.
namespace lockstep::cuda {

template <auto kRelease>
struct HandleDeleter {
  void operator()(auto* handle) const { kRelease(handle); }
};

template <class Pointer, auto kRelease>
using Handle = std::unique_ptr<std::remove_pointer_t<Pointer>, HandleDeleter<kRelease>>;

using DeviceMemory = Handle<std::byte*, cudaFree>;
using PinnedMemory = Handle<std::byte*, cudaFreeHost>;  // Kernels may use its address too.
using Stream = Handle<cudaStream_t, cudaStreamDestroy>;
using Event = Handle<cudaEvent_t, cudaEventDestroy>;

// Throws a system error that names `purpose` and the free memory if there is too little.
DeviceMemory allocate_device(int64_t bytes, std::string_view purpose);
PinnedMemory allocate_pinned(int64_t bytes);
Stream make_stream();
Event make_event(unsigned flags);

}  // namespace lockstep::cuda
