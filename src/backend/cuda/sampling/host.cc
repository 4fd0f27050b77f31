#include "backend/cuda/sampling/sampling.h"
#include "base/error.h"

namespace lockstep::cuda {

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
