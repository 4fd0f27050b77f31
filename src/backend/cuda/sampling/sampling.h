#pragma once

#include <cstdint>

#include "backend/cuda/context.h"
#include "plan/request.h"

namespace lockstep::cuda {

// What the device reports for one SampleRow.
struct SampleResult {
  Token token;
  float logprob;
  int32_t top_count;  // The entries of `top` beyond it are not written.
  TokenValue top[kMaxTopLogprobs];
};

// The Context::scratch that the op needs for any batch within `limits`. Throws an input error if
// the kernels do not cover its shape.
int64_t scratch_bytes(const Program& program, const Limits& limits, const op::Sample& op);

// `results` has an entry for each sample. The kernel only stores to it, so it may lie in mapped
// host memory. The launch depends on the batch's extents alone, so it may be captured.
void run(const Context& context, const op::Sample& op, SampleResult* results);

ScoredToken to_scored_token(const SampleResult& result);

}  // namespace lockstep::cuda
