#include "backend/tier/host_tier.h"

#include <cstring>
#include <utility>

#include "backend/cpu/machine.h"
#include "backend/cpu/pages.h"
#include "base/error.h"

namespace lockstep {
namespace {

// The CPU has one kind of memory, so this only rehearses what a GPU's tier does.
class CpuTier final : public HostTier {
 public:
  explicit CpuTier(TierShape shape)
      : shape_(std::move(shape)),
        memory_(shape_.pages * shape_.page_bytes, cpu::Pages::Use::kSparse) {}

  void copy(std::span<const PageCopy> stores, std::span<const PageCopy> loads) override {
    for (const PageCopy& store : stores) copy_page(store, true);
    for (const PageCopy& load : loads) copy_page(load, false);
  }

 private:
  void copy_page(const PageCopy& copy, bool to_host) const {
    LOCKSTEP_CHECK(copy.host_page >= 0 && copy.host_page < shape_.pages);
    for (const TierShape::Plane& plane : shape_.planes) {
      std::byte* device = plane.pages + copy.page.index * plane.page_bytes;
      std::byte* host = memory_.data() + copy.host_page * shape_.page_bytes + plane.offset;
      std::memcpy(to_host ? host : device, to_host ? device : host, plane.page_bytes);
    }
  }

  TierShape shape_;
  cpu::Pages memory_;
};

void check_fits(const Layout& layout, RankId rank, int64_t bytes) {
  const int64_t ranks = layout.ranks_of_node(layout.node_of(rank)).size();
  const int64_t memory = cpu::describe_machine().total_bytes;
  if (bytes <= memory / ranks) return;
  fail_input(
      "the host tier takes {} for each of this node's {} rank(s), but the machine or container has "
      "{}: lower --hicache-ratio or --hicache-size",
      format_bytes(bytes), ranks, format_bytes(memory));
}

}  // namespace

std::unique_ptr<HostTier> make_host_tier(const Layout& layout, const Program& program,
                                         Backend& backend, int32_t host_pages, Progress& progress) {
  TierShape shape{.pages = host_pages};
  for (BufferId id{0}; id.value < std::ssize(program.buffers); ++id.value) {
    if (program[id].storage != Storage::kPlane) continue;
    const int64_t bytes = program[id].row_bytes() * layout.limits.page_size;
    shape.planes.push_back({static_cast<std::byte*>(backend.address(id)), bytes, shape.page_bytes});
    shape.page_bytes += bytes;
  }
  check_fits(layout, program.rank, shape.pages * shape.page_bytes);
  // A rank without attention heads has no plane, and so nothing to copy.
  if (layout.device == Device::kCuda && !shape.planes.empty()) {
    return make_cuda_tier(shape, backend.stream(), progress);
  }
  return std::make_unique<CpuTier>(std::move(shape));
}

}  // namespace lockstep
