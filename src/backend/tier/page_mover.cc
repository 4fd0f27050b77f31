#include "backend/tier/page_mover.h"

#include <cstring>
#include <utility>

#include "backend/cpu/machine.h"
#include "backend/cpu/pages.h"
#include "base/error.h"

namespace lockstep {
namespace {

// The CPU has one kind of memory, so its host tier only rehearses a GPU's.
class CpuMover final : public PageMover {
 public:
  explicit CpuMover(TierShape shape)
      : shape_(std::move(shape)),
        memory_(shape_.pages * shape_.page_bytes, cpu::Pages::Use::kSparse) {}

  void move(const LaneDelta& delta) override {
    for (const TierShape::Plane& plane : shape_.planes) {
      const int64_t bytes = plane.page_bytes;
      const auto device = [&](int32_t page) { return plane.pages + page * bytes; };
      for (const PageCopy& store : delta.stores) {
        std::memcpy(host(store) + plane.offset, device(store.page.index), bytes);
      }
      for (const int32_t page : delta.freed) std::memset(device(page), kPoisonByte, bytes);
      for (const PageCopy& load : delta.loads) {
        std::memcpy(device(load.page.index), host(load) + plane.offset, bytes);
      }
      for (const PageClone& clone : delta.clones) {
        std::memcpy(device(clone.to.index), device(clone.from.index), bytes);
      }
    }
  }

 private:
  std::byte* host(const PageCopy& copy) const {
    LOCKSTEP_CHECK(copy.host_page >= 0 && copy.host_page < shape_.pages);
    return memory_.data() + copy.host_page * shape_.page_bytes;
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

std::unique_ptr<PageMover> make_page_mover(const Layout& layout, const Program& program,
                                           Backend& backend, int32_t host_pages,
                                           Progress& progress) {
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
    return make_cuda_mover(shape, backend.stream(), progress);
  }
  return std::make_unique<CpuMover>(std::move(shape));
}

}  // namespace lockstep
