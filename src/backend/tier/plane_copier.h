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

// Copies between planes and buffers of its own making, in which the strips lie end to end. It is
// for one thread at a time, runs beside the backend's steps, and has finished when it returns.
class PlaneCopier {
 public:
  virtual ~PlaneCopier() = default;

  // A thread other than the one that made the copier calls this first.
  virtual void attach_thread() = 0;
  // In host memory unless `on_gpu`. It shares no page with anything else.
  virtual std::shared_ptr<std::byte> allocate(int64_t bytes, bool on_gpu) = 0;
  virtual void clear(std::byte* first, int64_t bytes, bool on_gpu) = 0;

  virtual void read(std::span<const StridedBlock> strips, std::byte* to) = 0;
  virtual void write(std::span<const StridedBlock> strips, const std::byte* from) = 0;
};

// Make it on the backend's thread.
std::unique_ptr<PlaneCopier> make_plane_copier(Device device);
std::unique_ptr<PlaneCopier> make_cuda_plane_copier();

}  // namespace lockstep
