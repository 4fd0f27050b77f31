#include "backend/tier/plane_copier.h"

#include <sys/mman.h>

#include <cstring>

#include "base/error.h"

namespace lockstep {
namespace {

class CpuCopier final : public PlaneCopier {
 public:
  void attach_thread() override {}

  std::shared_ptr<std::byte> allocate(int64_t bytes, bool on_gpu) override {
    LOCKSTEP_CHECK(!on_gpu);
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) fail_errno("cannot allocate a buffer for KV transfers");
    return {static_cast<std::byte*>(memory), [bytes](std::byte* first) { munmap(first, bytes); }};
  }

  void clear(std::byte* first, int64_t bytes, bool) override { std::memset(first, 0, bytes); }

  void read(std::span<const StridedBlock> strips, std::byte* to) override {
    for (const StridedBlock& strip : strips) {
      for (int64_t row = 0; row < strip.rows; ++row, to += strip.width) {
        std::memcpy(to, strip.first + row * strip.pitch, strip.width);
      }
    }
  }

  void write(std::span<const StridedBlock> strips, const std::byte* from) override {
    for (const StridedBlock& strip : strips) {
      for (int64_t row = 0; row < strip.rows; ++row, from += strip.width) {
        std::memcpy(strip.first + row * strip.pitch, from, strip.width);
      }
    }
  }
};

}  // namespace

std::unique_ptr<PlaneCopier> make_plane_copier(Device device) {
  if (device == Device::kCuda) return make_cuda_plane_copier();
  return std::make_unique<CpuCopier>();
}

}  // namespace lockstep
