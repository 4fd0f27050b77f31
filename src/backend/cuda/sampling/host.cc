#include <algorithm>

#include "backend/cuda/sampling/sampling.h"

namespace lockstep::cuda {

LogitChanges::LogitChanges(ScratchLayout& layout, const Limits& limits, int32_t vocab_size)
    : max_edits(std::min<int64_t>(kMaxStepEdits, int64_t{limits.max_decode_rows()} * vocab_size)),
      max_mask_words(int64_t{limits.max_decode_rows()} * mask_words(vocab_size)),
      edits(layout.take<LogitEdit>(max_edits)),
      masks(layout.take<uint32_t>(max_mask_words)) {}

ScoredToken to_scored_token(const SampleResult& result) {
  return {result.token, result.logprob, {result.top, result.top + result.top_count}};
}

}  // namespace lockstep::cuda
