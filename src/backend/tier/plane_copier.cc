#include "backend/tier/plane_copier.h"

#include <cstring>

namespace lockstep {
namespace {

class CpuCopier final : public PlaneCopier {
 public:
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

std::unique_ptr<PlaneCopier> make_plane_copier(Device device, int64_t most_bytes) {
  if (device == Device::kCuda) return make_cuda_plane_copier(most_bytes);
  return std::make_unique<CpuCopier>();
}

}  // namespace lockstep
