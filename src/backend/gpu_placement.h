#pragma once

#include "backend/backend.h"
#include "base/error.h"

namespace lockstep {

struct GpuPlacement {
  int ordinal = 0;
  int sharers = 0;  // This node's ranks on that GPU, this one included.
};

// A node's ranks take consecutive GPUs of the `visible` ones. They wrap around past the last only
// with BackendOptions::share_gpus; otherwise that is an input error, the same on all its ranks.
inline GpuPlacement place_on_gpu(const BackendOptions& options, int visible) {
  const int64_t needed = int64_t{options.first_gpu} + options.local_ranks;
  if (needed > visible && !options.share_gpus) {
    fail_input(
        "this node's {} rank(s){} need {} GPUs, and it shows {}: check nvidia-smi and "
        "CUDA_VISIBLE_DEVICES, use fewer ranks or more nodes, or pass --share-gpus for a slow "
        "trial",
        options.local_ranks,
        options.first_gpu > 0 ? fmt::format(", from GPU {} on,", options.first_gpu) : "", needed,
        visible);
  }
  GpuPlacement place{.ordinal = (options.first_gpu % visible + options.local_rank) % visible};
  for (int rank = options.local_rank % visible; rank < options.local_ranks; rank += visible) {
    ++place.sharers;
  }
  return place;
}

}  // namespace lockstep
