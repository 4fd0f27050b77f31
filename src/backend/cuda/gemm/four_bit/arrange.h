#pragma once

#include <cuda_runtime_api.h>

#include "program/buffer.h"
#include "program/weight_sink.h"

namespace lockstep::cuda {

// Rows as a checkpoint has them, in memory that the GPU can read.
struct PlainRows {
  const std::byte* first;
  int64_t stride;  // In bytes.
};

// These move a block into the bands of its buffer, which begins at `start`. The first also reorders
// the bits of each run, as codes.cuh describes. The second is for scales or zero points, which have
// a value of `group_bytes` for each group.
void arrange_codes(cudaStream_t stream, PlainRows from, std::byte* start, const Buffer& buffer,
                   const Block& block);
void arrange_groups(cudaStream_t stream, PlainRows from, std::byte* start, const Buffer& buffer,
                    const Block& block, int group_bytes);

}  // namespace lockstep::cuda
