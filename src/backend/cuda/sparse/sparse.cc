#include "backend/cuda/sparse/sparse.h"

#include <algorithm>

#include "backend/cuda/attention/work.h"
#include "backend/cuda/scratch.h"
#include "backend/cuda/sparse/stages.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

struct IndexScratch {
  IndexScratch(void* memory, const Program& program, const Limits& limits, const op::Indexer& op)
      : layout(memory) {
    constexpr int64_t kBudget = (int64_t{256} << 20) / sizeof(float);
    const int64_t tokens = limits.max_step_tokens;
    capacity = std::min(kBudget, tokens * round_up(limits.context_length, kScoreAlignment));
    scores = layout.take<float>(capacity);
    if (program[op.cache].dtype == DType::kF8E4M3) {
      rounded = {layout.take<uint8_t>(tokens * op.heads * kIndexDim),
                 layout.take<float>(tokens * op.heads)};
    }
  }

  ScratchLayout layout;
  int64_t capacity;  // In scores. A longer context means fewer tokens at a time.
  float* scores;
  RoundedQueries rounded;
};

// For tokens that see at most `visible` positions.
void choose(const Context& context, const op::Indexer& op, const IndexScratch& scratch, Range rows,
            int sequence, int visible) {
  const auto stride = static_cast<int>(round_up(visible, kScoreAlignment));
  for (const Range part : cut_evenly(rows, scratch.capacity / stride)) {
    const ScoredRun run{static_cast<int>(part.begin),
                        static_cast<int>(part.size()),
                        sequence,
                        scratch.scores,
                        stride,
                        scratch.rounded};
    score_positions(context, op, run);
    select_positions(context, op, run);
  }
}

}  // namespace

int64_t scratch_bytes(const Program& program, const Limits& limits, const op::Indexer& op) {
  check_page_size(limits);
  const int64_t rotated = 2 * program[op.rope.frequencies].cols;
  if (op.head_dim != kIndexDim || rotated != kRopeDim) {
    fail_input(
        "the CUDA indexer needs an index_head_dim and a qk_rope_head_dim of {} and {}, not {} and "
        "{}; use --device cpu",
        kIndexDim, kRopeDim, op.head_dim, rotated);
  }
  const int64_t top_k = program[op.selection].cols;
  if (op.heads > kMostIndexHeads || top_k > kMostSelected) {
    fail_input(
        "the CUDA indexer takes an index_n_heads and an index_topk of at most {} and {}, not {} "
        "and {}; use --device cpu",
        kMostIndexHeads, kMostSelected, op.heads, top_k);
  }
  if (limits.context_length > kMostIndexedPositions) {
    fail_input(
        "the CUDA indexer takes contexts of at most {0} tokens, not {1}; use --context-length {0}",
        kMostIndexedPositions, limits.context_length);
  }
  if (program[op.cache].dtype == DType::kF32) {
    fail_input(
        "the CUDA indexer caches keys in bfloat16 or FP8, not float32; use --dtype bfloat16");
  }
  return IndexScratch(nullptr, program, limits, op).layout.bytes();
}

void run(const Context& context, const op::Indexer& op) {
  const IndexScratch scratch(context.scratch, context.program, context.limits, op);
  store_index_keys(context, op, scratch.rounded);
  const int top_k = context.cols(op.selection);
  if (context.limits.context_length <= top_k) return;

  const Batch& batch = context.batch;
  const int decoding = decode_rows(batch);
  choose(context, op, scratch, {0, decoding}, ScoredRun::kDecoding, context.limits.context_length);
  if (batch.shape_class == ShapeClass::kDecode) return;
  for (int i = decoding; i < std::ssize(batch.sequences); ++i) {
    choose(context, op, scratch, selecting_rows(batch.sequences[i], top_k), i,
           batch.sequences[i].context);
  }
}

}  // namespace lockstep::cuda
