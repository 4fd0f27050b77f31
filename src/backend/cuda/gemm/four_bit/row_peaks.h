#pragma once

#include <span>
#include <vector>

#include "backend/cuda/handles.h"
#include "program/program.h"

namespace lockstep::cuda::four_bit {

// The largest scale in each row of the weights that multiply an input in FP8. Fp8Fragments holds a
// row's weights relative to it.
class RowPeaks {
 public:
  explicit RowPeaks(const Program& program);

  // On the device, by the BufferId of the scales. Null for all other buffers.
  std::span<uint8_t* const> addresses() const { return addresses_; }

  // Reads these rows of the buffer at `start`, if it has such scales. They lie in bands by then.
  void update(cudaStream_t stream, BufferId id, const std::byte* start, Range rows) const;

 private:
  const Program& program_;
  DeviceMemory memory_;
  std::vector<uint8_t*> addresses_;
};

}  // namespace lockstep::cuda::four_bit
