#include <algorithm>

#include "backend/cuda/sampling/sampling.h"
#include "base/error.h"

namespace lockstep::cuda {

LogitChanges::LogitChanges(ScratchLayout& layout, const Limits& limits, int32_t vocab_size)
    : max_edits(std::min<int64_t>(kMaxStepEdits, int64_t{limits.max_decode_rows()} * vocab_size)),
      max_mask_words(int64_t{limits.max_decode_rows()} * mask_words(vocab_size)),
      edits(layout.take<LogitEdit>(max_edits)),
      masks(layout.take<uint32_t>(max_mask_words)) {}

int64_t scratch_bytes(const Program&, const Limits&, const op::Sample& op) {
  constexpr int kMaxVocabSize = 1 << 19;  // So that one block's EditWords fit any device.
  if (op.vocab_size > kMaxVocabSize) {
    fail_input("CUDA sampling takes a vocabulary of at most {} tokens, not {}; use --device cpu",
               kMaxVocabSize, op.vocab_size);
  }
  return 0;
}

ScoredToken to_scored_token(const SampleResult& result) {
  return {result.token, result.logprob, {result.top, result.top + result.top_count}};
}

}  // namespace lockstep::cuda
