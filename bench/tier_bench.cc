// Times the host tier's copies at V2-Lite's shape, beside plain copies of as much pinned memory.
#include <fmt/core.h>

#include <algorithm>
#include <functional>

#include "backend/cuda/context.h"
#include "backend/cuda/handles.h"
#include "backend/tier/page_mover.h"

namespace lockstep::cuda {
namespace {

constexpr int kLayers = 27;
constexpr int kPages = 128;  // Of a prompt of 8,192 tokens.
constexpr int64_t kPlanePageBytes = int64_t{64} * 576 * 2;
constexpr int64_t kBytes = kPlanePageBytes * kLayers * kPages;
constexpr int kRuns = 9;

double median_rate(const std::function<void()>& enqueue) {
  std::vector<double> seconds;
  for (int run = 0; run < kRuns; ++run) {
    const Clock::time_point start = Clock::now();
    enqueue();
    check(cudaDeviceSynchronize(), "a copy failed");
    seconds.push_back(seconds_since(start));
  }
  std::ranges::sort(seconds);
  return kBytes / seconds[kRuns / 2] / 1e9;
}

// Neighbouring pages lie apart on both sides.
std::vector<PageCopy> scattered() {
  std::vector<PageCopy> copies;
  for (int32_t i = 0; i < kPages; ++i) {
    copies.push_back({{i * 37 % kPages}, i * 59 % kPages});
  }
  return copies;
}

void run() {
  const Stream stream = make_stream();
  const DeviceMemory device = allocate_device(kBytes, "the pages");
  const PinnedMemory host = allocate_pinned(kBytes);
  TierShape shape{.page_bytes = kPlanePageBytes * kLayers, .pages = kPages};
  for (int layer = 0; layer < kLayers; ++layer) {
    const int64_t offset = layer * kPlanePageBytes;
    shape.planes.push_back({device.get() + offset * kPages, kPlanePageBytes, offset});
  }
  Progress progress;
  const std::unique_ptr<PageMover> mover = make_cuda_mover(shape, stream.get(), progress);

  const auto plain = [&](void* to, const void* from) {
    return median_rate([&] {
      check(cudaMemcpyAsync(to, from, kBytes, cudaMemcpyDefault, stream.get()), "cannot copy");
    });
  };
  const auto report = [&](const char* name, const LaneDelta& delta, double pinned) {
    const double rate = median_rate([&] { mover->move(delta); });
    fmt::print("{:<14}{:6.1f} GB/s, {:3.0f}% of {:.1f}\n", name, rate, 100 * rate / pinned, pinned);
  };
  report("To the host", {.stores = scattered()}, plain(host.get(), device.get()));
  report("To the GPU", {.loads = scattered()}, plain(device.get(), host.get()));
}

}  // namespace
}  // namespace lockstep::cuda

int main() {
  lockstep::cuda::run();
}
