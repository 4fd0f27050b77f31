#include "backend/cuda/sparse/sparse.h"

#include <algorithm>
#include <bit>

#include "backend/cuda/attention/work.h"
#include "backend/cuda/scratch.h"
#include "backend/cuda/sparse/stages.h"

namespace lockstep::cuda {
namespace {

struct IndexScratch {
  IndexScratch(void* memory, const Program& program, const Limits& limits, const Search& search)
      : layout(memory) {
    constexpr int64_t kBudget = (int64_t{256} << 20) / sizeof(float);
    const int64_t tokens = limits.max_step_tokens;
    const int64_t positions = round_up(limits.context_length >> search.shift, kScoreAlignment);
    capacity = std::min(kBudget, tokens * ScoredRun::stride_for(static_cast<int>(positions)));
    scores = layout.take<uint32_t>(capacity);
    if (program[search.cache].dtype == DType::kF8E4M3) {
      rounded = {layout.take<uint8_t>(tokens * search.heads * kIndexDim),
                 layout.take<float>(tokens * search.heads)};
    }
  }

  ScratchLayout layout;
  int64_t capacity;  // In scores. A longer context means fewer tokens at a time.
  uint32_t* scores;
  RoundedQueries rounded;
};

// Without the heads' weights.
template <class Op>
Search search_of(const Program& program, const Op& op) {
  return {.q = op.q,
          .cache = op.cache,
          .selection = op.selection,
          .heads = op.heads,
          .scale = op.scale,
          .shift = std::countr_zero<uint32_t>(program[op.cache].tokens_per_row)};
}

// For tokens whose context is at most so long.
void choose(const Context& context, const Search& search, const IndexScratch& scratch, Range rows,
            int sequence, int longest) {
  if (rows.empty()) return;
  const auto positions = static_cast<int>(round_up(longest >> search.shift, kScoreAlignment));
  for (const Range part : cut_evenly(rows, scratch.capacity / ScoredRun::stride_for(positions))) {
    const ScoredRun run{static_cast<int>(part.begin),
                        static_cast<int>(part.size()),
                        sequence,
                        scratch.scores,
                        positions,
                        search.shift,
                        scratch.rounded};
    score_positions(context, search, run);
    select_positions(context, search, run);
  }
}

// The heads' weights are the columns of `weights` from `first_column` on.
template <class Op>
void index(const Context& context, const Op& op, BufferId weights, int first_column) {
  Search search = search_of(context.program, op);
  search.head_weights = context.data<float>(weights) + first_column;
  search.weights_stride = context.cols(weights);
  const IndexScratch scratch(context.scratch, context.program, context.limits, search);
  store_index_keys(context, op, scratch.rounded);
  // The longest context that leaves a token no choice.
  const int whole = ((context.cols(op.selection) + 1) << search.shift) - 1;
  if (context.limits.context_length <= whole) return;

  const Batch& batch = context.batch;
  const int decoding = decode_rows(batch);
  choose(context, search, scratch, {0, decoding}, ScoredRun::kDecoding,
         context.limits.context_length);
  if (batch.shape_class == ShapeClass::kDecode) return;
  for (int i = decoding; i < std::ssize(batch.sequences); ++i) {
    choose(context, search, scratch, selecting_rows(batch.sequences[i], whole), i,
           batch.sequences[i].context);
  }
}

}  // namespace

int64_t scratch_bytes(const Program& program, const Limits& limits, const op::Indexer& op) {
  return IndexScratch(nullptr, program, limits, search_of(program, op)).layout.bytes();
}

int64_t scratch_bytes(const Program& program, const Limits& limits,
                      const op::CompressedIndexer& op) {
  return IndexScratch(nullptr, program, limits, search_of(program, op)).layout.bytes();
}

void run(const Context& context, const op::Indexer& op) {
  index(context, op, op.head_weights, 0);
}

void run(const Context& context, const op::CompressedIndexer& op) {
  index(context, op, op.keys.in, op.weights_column);
}

}  // namespace lockstep::cuda
