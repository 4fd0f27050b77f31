#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "plan/step.h"

namespace lockstep {

// One rank's part of the pages that the prefix cache has moved off the device. Which pages those
// are, only the scheduler knows. A host page holds every plane's share, end to end.
class HostTier {
 public:
  virtual ~HostTier() = default;

  // Runs the stores, then the loads, after all earlier copies. They may overlap what the backend
  // has enqueued so far, and end before anything that it enqueues later.
  virtual void copy(std::span<const PageCopy> stores, std::span<const PageCopy> loads) = 0;
};

// Call it after Backend::allocate_pages. Throws an input error if the tiers of this node's ranks
// together would not fit in its memory. Pinning is slow, and shows as loading in `progress`.
std::unique_ptr<HostTier> make_host_tier(const Layout& layout, const Program& program,
                                         Backend& backend, int32_t host_pages, Progress& progress);

// What the tiers of both devices are made from.
struct TierShape {
  struct Plane {
    std::byte* pages = nullptr;  // On the device.
    int64_t page_bytes = 0;
    int64_t offset = 0;  // Within a host page.
  };

  std::vector<Plane> planes;
  int64_t page_bytes = 0;  // Of a host page.
  int32_t pages = 0;
};

std::unique_ptr<HostTier> make_cuda_tier(const TierShape& shape, void* stream, Progress& progress);

}  // namespace lockstep
