#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "plan/layout.h"

namespace lockstep {

// Some columns of one page of a plane, on the device.
struct StridedBlock {
  std::byte* first = nullptr;
  int64_t rows = 0;
  int64_t width = 0;  // In bytes, like the pitch.
  int64_t pitch = 0;

  int64_t bytes() const { return rows * width; }
};

// Copies between planes and host memory, where the strips lie end to end. It is for one thread of
// its own, runs beside the backend's steps, and has finished when it returns.
class PlaneCopier {
 public:
  virtual ~PlaneCopier() = default;

  virtual void read(std::span<const StridedBlock> strips, std::byte* to) = 0;
  virtual void write(std::span<const StridedBlock> strips, const std::byte* from) = 0;
};

// No call may copy more than `most_bytes`. Make it on the backend's thread.
std::unique_ptr<PlaneCopier> make_plane_copier(Device device, int64_t most_bytes);
std::unique_ptr<PlaneCopier> make_cuda_plane_copier(int64_t most_bytes);

}  // namespace lockstep
