#pragma once

#include <cstdint>

#include "backend/cuda/context.h"
#include "program/cuda_limits.h"

// The residual streams of hyper-connections.
namespace lockstep::cuda {

int64_t scratch_bytes(const Program& program, const Limits& limits, const op::MixStreams& op);
// It also writes Context::rounded, if its source is the op's output.
void run(const Context& context, const op::MixStreams& op);

}  // namespace lockstep::cuda
