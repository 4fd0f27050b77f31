#pragma once

#include <cstdint>

#include "backend/cuda/context.h"
#include "backend/cuda/scratch.h"
#include "plan/sampling.h"

namespace lockstep::cuda {

// What the device reports for one SampleRow.
struct SampleResult {
  Token token;
  float logprob;
  int32_t top_count;  // The entries of `top` beyond it are not written.
  TokenValue top[kMaxTopLogprobs];
};

// Room on the device for Batch::edits and Batch::masks. It begins at DeviceBatch::edits.
struct LogitChanges {
  LogitChanges() = default;
  LogitChanges(ScratchLayout& layout, const Limits& limits, int32_t vocab_size);

  int64_t max_edits = 0;
  int64_t max_mask_words = 0;
  const LogitEdit* edits = nullptr;
  const uint32_t* masks = nullptr;
};

// `results` has an entry for each sample. The kernel only stores to it, so it may lie in mapped
// host memory. The launch depends on the batch's extents alone, so it may be captured.
void run(const Context& context, const op::Sample& op, SampleResult* results);

ScoredToken to_scored_token(const SampleResult& result);

}  // namespace lockstep::cuda
