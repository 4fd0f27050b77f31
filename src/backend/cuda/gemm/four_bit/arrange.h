#pragma once

#include <cuda_runtime_api.h>

#include "program/buffer.h"
#include "program/weight_sink.h"

namespace lockstep::cuda {

// Reorders a block of four-bit codes that has just been written, as codes.cuh describes. `first` is
// its first word.
void arrange_codes(cudaStream_t stream, void* first, const Buffer& buffer, const Block& block);

// Moves a block of scales or zero points into the bands of its buffer, which begins at `start`. The
// rows at `from` are as long as the buffer's, and have a value of `group_bytes` for each group.
void arrange_groups(cudaStream_t stream, const std::byte* from, std::byte* start,
                    const Buffer& buffer, const Block& block, int group_bytes);

}  // namespace lockstep::cuda
