#pragma once

#include <memory>

#include "backend/backend.h"
#include "control/rank_messages.h"

namespace lockstep {

// Takes this rank's share of its node: a GPU, or some of the cores. Throws an input error if the
// weights of `program` cannot fit there.
std::unique_ptr<Backend> open_backend(const RankSetup& setup, const Program& program,
                                      Progress& progress,
                                      std::function<WeightMemory(int64_t)> weight_memory);

}  // namespace lockstep
