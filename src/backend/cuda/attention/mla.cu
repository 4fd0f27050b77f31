#include <algorithm>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/attention/mla_projections.cuh"
#include "backend/cuda/attention/prompt.cuh"

// Decode rows attend over the latents themselves. For a prompt that would take 3.4 times the
// arithmetic, so its context is expanded into keys and values instead, a piece at a time.
namespace lockstep::cuda {
namespace {

// The most keys that are expanded at once: a few steps' worth, as far as they fit the budget.
int32_t max_key_rows(const Limits& limits, int heads) {
  constexpr int64_t kBudgetBytes = int64_t{256} << 20;
  const int64_t affordable = kBudgetBytes / (heads * kExpandedDim * sizeof(bf16));
  return round_up(std::min(int64_t{8} * limits.max_step_tokens, affordable), kPromptTileRows);
}

// Decode rows are finished before prompts begin, so the two use the same memory.
struct DecodeScratch {
  DecodeScratch(void* memory, const Limits& limits, int heads)
      : layout(memory),
        partials(layout, limits, heads, 1, kLatentDim),
        queries(layout.take<bf16>(int64_t{limits.max_running} * heads * kMlaCacheDim)) {}

  ScratchLayout layout;
  Partials partials;
  bf16* queries;
};

struct PromptScratch {
  PromptScratch(void* memory, const Limits& limits, int heads) : layout(memory) {
    const int64_t key_rows = max_key_rows(limits, heads);
    const int64_t carried =
        limits.context_length > key_rows ? int64_t{limits.max_step_tokens} * heads : 0;
    expanded = layout.take<bf16>(key_rows * heads * kExpandedDim);
    carried_out = layout.take<float>(carried * kMlaValueDim);
    carried_log_weights = layout.take<float>(carried);
  }

  ScratchLayout layout;
  bf16* expanded;
  float* carried_out;
  float* carried_log_weights;
};

void attend_prompts(const Context& context, const op::MlaAttention& op) {
  const PromptScratch scratch(context.scratch, context.limits, op.heads);
  const Prompt prompt{.queries = context.data<bf16>(op.q),
                      .query_cols = context.cols(op.q),
                      .keys = scratch.expanded,
                      .key_cols = op.heads * kExpandedDim,
                      .out = context.data<bf16>(op.out),
                      .heads = op.heads,
                      .scale = base2_scale(op.softmax_scale),
                      .cache = context.data<bf16>(op.cache),
                      .carried_out = scratch.carried_out,
                      .carried_log_weights = scratch.carried_log_weights};
  for (const Piece& piece :
       cut_into_pieces(context.batch, max_key_rows(context.limits, op.heads))) {
    expand_latents(context, op, piece, scratch.expanded);
    attend_expanded(context, prompt, piece);
  }
}

}  // namespace

int64_t scratch_bytes(const Program& program, const Limits& limits, const op::MlaAttention& op) {
  check_shape(program, limits, op);
  return std::max(DecodeScratch(nullptr, limits, op.heads).layout.bytes(),
                  PromptScratch(nullptr, limits, op.heads).layout.bytes());
}

void run(const Context& context, const op::MlaAttention& op) {
  const int rows = decode_rows(context.batch);
  const DecodeScratch scratch(context.scratch, context.limits, op.heads);
  store_and_absorb(context, op, rows, scratch.queries);
  if (rows > 0) {
    const bool wide = op.heads > kDecodeHeads && context.generation == kHopper;
    (wide ? attend_latents_wide : attend_latents)(
        context, {scratch.queries, op.heads * kMlaCacheDim, context.data<bf16>(op.cache),
                  kMlaCacheDim, rows, base2_scale(op.softmax_scale), scratch.partials});
    merge_and_project(context, op, rows, scratch.partials, /*merged=*/scratch.queries);
  }
  attend_prompts(context, op);
}

}  // namespace lockstep::cuda
