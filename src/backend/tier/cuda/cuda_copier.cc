#include <cstring>

#include "backend/cuda/context.h"
#include "backend/cuda/handles.h"
#include "backend/tier/plane_copier.h"
#include "base/error.h"

namespace lockstep {
namespace cuda {
namespace {

constexpr const char* kCopyFailure = "cannot copy KV between the GPU and the host";

// It uses the copy engines, and so need not wait for room among a step's kernels.
class CudaCopier final : public PlaneCopier {
 public:
  explicit CudaCopier(int64_t most_bytes)
      : capacity_(most_bytes), staging_(allocate_pinned(most_bytes)) {
    check(cudaGetDevice(&gpu_), kCopyFailure);
  }

  void read(std::span<const StridedBlock> strips, std::byte* to) override {
    const int64_t bytes = bytes_of(strips);
    copy(strips, cudaMemcpyDeviceToHost);
    std::memcpy(to, staging_.get(), bytes);
  }

  void write(std::span<const StridedBlock> strips, const std::byte* from) override {
    std::memcpy(staging_.get(), from, bytes_of(strips));
    copy(strips, cudaMemcpyHostToDevice);
  }

 private:
  int64_t bytes_of(std::span<const StridedBlock> strips) const {
    int64_t bytes = 0;
    for (const StridedBlock& strip : strips) bytes += strip.bytes();
    LOCKSTEP_CHECK(bytes <= capacity_);
    return bytes;
  }

  void copy(std::span<const StridedBlock> strips, cudaMemcpyKind kind) const {
    check(cudaSetDevice(gpu_), kCopyFailure);
    std::byte* host = staging_.get();
    for (const StridedBlock& strip : strips) {
      check(kind == cudaMemcpyDeviceToHost
                ? cudaMemcpy2DAsync(host, strip.width, strip.first, strip.pitch, strip.width,
                                    strip.rows, kind, stream_.get())
                : cudaMemcpy2DAsync(strip.first, strip.pitch, host, strip.width, strip.width,
                                    strip.rows, kind, stream_.get()),
            kCopyFailure);
      host += strip.bytes();
    }
    check(cudaStreamSynchronize(stream_.get()), kCopyFailure);
  }

  int gpu_ = 0;
  int64_t capacity_;
  PinnedMemory staging_;
  Stream stream_ = make_stream();
};

}  // namespace
}  // namespace cuda

std::unique_ptr<PlaneCopier> make_cuda_plane_copier(int64_t most_bytes) {
  return std::make_unique<cuda::CudaCopier>(most_bytes);
}

}  // namespace lockstep
