#include "backend/weight_arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include "backend/cpu/pages.h"
#include "base/error.h"
#include "base/range.h"

namespace lockstep {
namespace {

class CpuArenaOwner final : public ArenaOwner {
 public:
  explicit CpuArenaOwner(int64_t bytes) : file_(memfd_create("lockstep-weights", MFD_CLOEXEC)) {
    // The rank touches its pages first, so that they come from its own NUMA nodes.
    if (!file_.valid() || ftruncate(file_.get(), bytes) != 0) {
      fail_errno("cannot create shared memory");
    }
  }

  int descriptor() const override { return file_.get(); }

 private:
  UniqueFd file_;
};

class CpuArenaMapping final : public ArenaMapping {
 public:
  CpuArenaMapping(const UniqueFd& file, int64_t bytes)
      : addresses_(bytes + cpu::kHugePageBytes, cpu::Pages::Use::kSparse), bytes_(bytes) {
    const auto first = reinterpret_cast<intptr_t>(addresses_.data());
    data_ = addresses_.data() + (round_up(first, cpu::kHugePageBytes) - first);
    if (mmap(data_, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(), 0) ==
        MAP_FAILED) {
      fail_errno("cannot map shared memory");
    }
  }

  std::byte* data() const override { return data_; }
  void make_read_only() override {
    if (mprotect(data_, bytes_, PROT_READ) != 0) fail_errno("cannot protect shared memory");
  }

 private:
  cpu::Pages addresses_;  // Enough to begin on a huge page.
  int64_t bytes_;
  std::byte* data_ = nullptr;
};

}  // namespace

std::unique_ptr<ArenaOwner> create_cpu_arena(int64_t bytes) {
  return std::make_unique<CpuArenaOwner>(bytes);
}

std::unique_ptr<ArenaMapping> map_cpu_arena(UniqueFd descriptor, int64_t bytes) {
  return std::make_unique<CpuArenaMapping>(descriptor, bytes);
}

}  // namespace lockstep
