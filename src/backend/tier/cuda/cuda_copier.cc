#include <cstring>

#include "backend/cuda/context.h"
#include "backend/cuda/handles.h"
#include "backend/tier/plane_copier.h"
#include "base/error.h"

namespace lockstep {
namespace cuda {
namespace {

constexpr const char* kCopyFailure = "cannot copy KV for a transfer between cells";
// cudaMalloc packs smaller allocations into blocks of this size, and CUDA IPC shares whole blocks.
constexpr int64_t kGpuPageBytes = 2 << 20;

// The runtime's copies on a stream of its own, so it waits for no step.
class CudaCopier final : public PlaneCopier {
 public:
  CudaCopier() { check(cudaGetDevice(&gpu_), kCopyFailure); }

  void attach_thread() override { check(cudaSetDevice(gpu_), kCopyFailure); }

  std::shared_ptr<std::byte> allocate(int64_t bytes, bool on_gpu) override {
    if (!on_gpu) return allocate_pinned(bytes);
    const int64_t pages = (bytes + kGpuPageBytes - 1) / kGpuPageBytes;
    return allocate_device(pages * kGpuPageBytes, "KV transfers between cells");
  }

  void clear(std::byte* first, int64_t bytes, bool on_gpu) override {
    if (on_gpu) {
      check(cudaMemsetAsync(first, 0, bytes, stream_.get()), kCopyFailure);
      check(cudaStreamSynchronize(stream_.get()), kCopyFailure);
    } else {
      std::memset(first, 0, bytes);
    }
  }

  void read(std::span<const StridedBlock> strips, std::byte* to) override {
    for (const StridedBlock& strip : strips) {
      copy(strip, to, strip.width, strip.first, strip.pitch);
      to += strip.bytes();
    }
    check(cudaStreamSynchronize(stream_.get()), kCopyFailure);
  }

  void write(std::span<const StridedBlock> strips, const std::byte* from) override {
    for (const StridedBlock& strip : strips) {
      copy(strip, strip.first, strip.pitch, from, strip.width);
      from += strip.bytes();
    }
    check(cudaStreamSynchronize(stream_.get()), kCopyFailure);
  }

 private:
  void copy(const StridedBlock& shape, std::byte* to, int64_t to_pitch, const std::byte* from,
            int64_t from_pitch) const {
    check(cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, shape.width, shape.rows,
                            cudaMemcpyDefault, stream_.get()),
          kCopyFailure);
  }

  int gpu_ = 0;
  Stream stream_ = make_stream();
};

}  // namespace
}  // namespace cuda

std::unique_ptr<PlaneCopier> make_cuda_plane_copier() {
  return std::make_unique<cuda::CudaCopier>();
}

}  // namespace lockstep
