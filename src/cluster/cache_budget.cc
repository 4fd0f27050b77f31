#include "cluster/cache_budget.h"

#include <algorithm>

#include "base/units.h"

namespace lockstep {
namespace {

// Left free for each rank: graphs, and what libraries allocate as they first run.
constexpr int64_t kCudaHeadroom = int64_t{1} << 30;

}  // namespace

int32_t CacheBudget::pages_for(const Layout& layout, const Program& program,
                               const DeviceReport& device) const {
  const Limits& limits = layout.limits;
  const int64_t weights = program.bytes_in(Storage::kWeight);
  const auto share_of = [&](int64_t bytes) {
    return static_cast<int64_t>(memory_fraction * static_cast<double>(bytes)) / device.sharers;
  };
  const int64_t allowed =
      of_free_memory ? weights + share_of(device.free_bytes) : share_of(device.total_bytes);
  const int64_t headroom = layout.device == Device::kCuda ? kCudaHeadroom : 0;
  const int64_t bytes = std::min(allowed - weights, device.free_bytes / device.sharers - headroom);
  // On the CPU, a host tier lies in the same memory as the pool.
  const double copies = layout.device == Device::kCpu ? 1 + layout.cache.host_ratio : 1;
  const auto page_bytes = static_cast<int64_t>(
      copies * static_cast<double>(std::max<int64_t>(program.cache_bytes_per_token(), 1) *
                                   limits.page_size));
  if (bytes < page_bytes) {
    fail_input(
        "no memory is left for the KV cache on rank {}: its weights take {} of the {} that "
        "--mem-fraction-static {} allows, and {} of {} is free; raise that fraction, free some "
        "memory, or use more GPUs or nodes",
        program.rank.value, format_bytes(weights), format_bytes(allowed), memory_fraction,
        format_bytes(device.free_bytes), device.name);
  }
  int64_t usable = limits.max_running * ceil_div(limits.context_length, limits.page_size);
  if (max_tokens) usable = std::min(usable, ceil_div(*max_tokens, limits.page_size));
  return static_cast<int32_t>(std::min({bytes / page_bytes, usable, int64_t{INT32_MAX}}));
}

}  // namespace lockstep
