#include <algorithm>

#include "backend/cuda/context.h"
#include "backend/cuda/handles.h"
#include "backend/tier/cuda/copy.h"
#include "backend/tier/host_tier.h"
#include "base/error.h"

namespace lockstep {
namespace cuda {
namespace {

// Pinned in pieces, so that start-up shows progress while hundreds of gigabytes are.
constexpr int64_t kChunkBytes = int64_t{1} << 28;
constexpr const char* kFailure = "cannot copy pages between the GPU and the host tier";

class CudaTier final : public HostTier {
 public:
  CudaTier(const TierShape& shape, cudaStream_t compute, Progress& progress)
      : shape_(shape),
        chunk_pages_(std::max<int64_t>(1, kChunkBytes / shape.page_bytes)),
        compute_(compute) {
    progress.bytes_to_load += shape.pages * shape.page_bytes;
    for (int64_t first = 0; first < shape.pages; first += chunk_pages_) {
      const int64_t bytes = std::min(chunk_pages_, shape.pages - first) * shape.page_bytes;
      chunks_.push_back(allocate_pinned(bytes));
      progress.bytes_loaded += bytes;
    }
    std::vector<PlaneSpan> spans;
    for (const TierShape::Plane& plane : shape.planes) {
      LOCKSTEP_CHECK(plane.page_bytes % 16 == 0);
      spans.push_back({plane.pages, static_cast<int32_t>(plane.page_bytes),
                       static_cast<int32_t>(plane.offset)});
    }
    const auto bytes = static_cast<int64_t>(std::span(spans).size_bytes());
    planes_ = allocate_device(bytes, "the host tier's table");
    check(
        cudaMemcpyAsync(planes_.get(), spans.data(), bytes, cudaMemcpyHostToDevice, stream_.get()),
        kFailure);
    // A kernel's first launch loads it, which waits for all that is running: not under a request.
    copy_pages(stream_.get(), {});
    check(cudaStreamSynchronize(stream_.get()), kFailure);
  }

  ~CudaTier() override { cudaStreamSynchronize(stream_.get()); }

  void copy(std::span<const PageCopy> stores, std::span<const PageCopy> loads) override {
    if (stores.empty() && loads.empty()) return;
    enqueue(stores, true);
    enqueue(loads, false);
    check(cudaEventRecord(copied_.get(), stream_.get()), kFailure);
    check(cudaStreamWaitEvent(compute_, copied_.get()), kFailure);
  }

 private:
  void enqueue(std::span<const PageCopy> copies, bool to_host) const {
    while (!copies.empty()) {
      CopyList list{.planes = reinterpret_cast<const PlaneSpan*>(planes_.get()),
                    .plane_count = static_cast<int32_t>(shape_.planes.size()),
                    .to_host = to_host};
      for (; list.count < CopyList::kCapacity && !copies.empty(); copies = copies.subspan(1)) {
        list.host_pages[list.count] = host_page(copies.front().host_page);
        list.device_pages[list.count++] = copies.front().page.index;
      }
      copy_pages(stream_.get(), list);
      check(cudaGetLastError(), kFailure);
    }
  }

  std::byte* host_page(int32_t page) const {
    LOCKSTEP_CHECK(page >= 0 && page < shape_.pages);
    return chunks_[page / chunk_pages_].get() + page % chunk_pages_ * shape_.page_bytes;
  }

  TierShape shape_;
  int64_t chunk_pages_;
  cudaStream_t compute_;
  Stream stream_ = make_stream();
  Event copied_ = make_event(cudaEventDisableTiming);
  std::vector<PinnedMemory> chunks_;
  DeviceMemory planes_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<HostTier> make_cuda_tier(const TierShape& shape, void* stream, Progress& progress) {
  return std::make_unique<cuda::CudaTier>(shape, static_cast<cudaStream_t>(stream), progress);
}

}  // namespace lockstep
