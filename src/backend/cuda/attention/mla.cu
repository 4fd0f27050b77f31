#include <algorithm>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/attention/mla_projections.cuh"
#include "backend/cuda/attention/prompt.cuh"

// op::MlaAttention: chooses the kernels for each kind of row. Decode rows attend over the latents
// themselves. For a prompt that would take 3.4 times the arithmetic, so its context is expanded
// into keys and values instead, a piece at a time. Prompt tokens that select their keys share none,
// and so are treated like decode rows, as are all those of GlmHeads.
//
// The one kernel here turns selected positions into cache rows, with a block for each token and a
// thread for each position. It is bound by the latency of its two dependent loads.
namespace lockstep::cuda {
namespace {

constexpr int64_t kBudgetBytes = int64_t{256} << 20;  // Of scratch memory, for prompts.

// A token that sees no more positions than this attends to them all.
int32_t top_k_of(const Program& program, const op::MlaAttention& op) {
  return op.selection.valid() ? static_cast<int32_t>(program[op.selection].cols) : kNoLimit;
}

// Each kind of row is finished before the next begins, so both kinds of scratch share their memory.
struct LatentScratch {
  LatentScratch(void* memory, const Program& program, const Limits& limits,
                const op::MlaAttention& op)
      : layout(memory),
        rows(max_rows(limits, op)),
        parts(FixedParts::of(program, limits, op.heads, op.heads, kLatentDim)),
        partials(layout, rows, op.heads, 1, kLatentDim, parts),
        queries(layout.take<bf16>(int64_t{rows} * op.heads * kMlaCacheDim)) {
    if (op.selection.valid()) selected = layout.take<int32_t>(rows * program[op.selection].cols);
  }

  static int32_t max_rows(const Limits& limits, const op::MlaAttention& op) {
    if (!op.selection.valid()) return limits.max_decode_rows();
    const int64_t affordable =
        kBudgetBytes / (op.heads * (kMlaCacheDim + kLatentDim) * sizeof(bf16));
    return std::clamp<int64_t>(affordable, limits.max_decode_rows(), limits.max_step_tokens);
  }

  ScratchLayout layout;
  int32_t rows;
  FixedParts parts;
  SplitKvResults partials;
  bf16* queries;  // A row's attention takes their place.
  int32_t* selected = nullptr;
};

struct PromptScratch {
  PromptScratch(void* memory, const Program& program, const Limits& limits,
                const op::MlaAttention& op)
      : layout(memory) {
    const int64_t affordable = kBudgetBytes / (op.heads * kExpandedDim * sizeof(bf16));
    key_rows = round_up(std::min(int64_t{8} * limits.max_step_tokens, affordable), kPromptTileRows);
    const bool cut = std::min(limits.context_length, top_k_of(program, op)) > key_rows;
    const int64_t carried = cut ? int64_t{limits.max_step_tokens} * op.heads : 0;
    expanded = layout.take<bf16>(int64_t{key_rows} * op.heads * kExpandedDim);
    carried_out = layout.take<float>(carried * kMlaValueDim);
    carried_weights = layout.take<float2>(4 * carried);
  }

  ScratchLayout layout;
  int32_t key_rows;  // Expanded at once: a few steps' worth, as far as they fit the budget.
  bf16* expanded;
  float* carried_out;
  float2* carried_weights;
};

struct Selection {
  const int32_t* positions;  // [tokens, top_k]
  int top_k;
  int first_row;
  int sequences;        // The rows lie in this many of the batch's first ones.
  int32_t* cache_rows;  // [rows, top_k]
};

constexpr int kLocateThreads = 512;

// Looks a row's selected positions up in its pages, once for all heads.
__global__ __launch_bounds__(kLocateThreads) void locate_kernel(const Selection selection,
                                                                const DeviceBatch batch,
                                                                Stamp stamp) {
  let_next_kernel_start();
  const int64_t row = selection.first_row + blockIdx.x;
  int sequence = 0;
  for (int end = selection.sequences; end - sequence > 1;) {
    const int middle = (sequence + end) / 2;
    // In a second micro-batch, the first sequence is not the step's first.
    (batch.sequences[middle].first_row - batch.sequences[0].first_row <= row ? sequence : end) =
        middle;
  }
  const int32_t* pages = batch.pages + batch.sequences[sequence].first_page;
  enter_op(stamp);
#pragma unroll 4
  for (int i = threadIdx.x; i < selection.top_k; i += kLocateThreads) {
    const int position = selection.positions[row * selection.top_k + i];
    selection.cache_rows[int64_t{blockIdx.x} * selection.top_k + i] =
        position < 0 ? 0 : pages[position / kPageSize] * kPageSize + position % kPageSize;
  }
}

// Tokens that select their keys share none, and fixed parts depend on each token's own context. A
// few rows find each other's keys in L2.
bool folds_chains(const Context& context, const DecodeParams& decode) {
  const int stride = context.batch.chain_stride;
  const AttendedKeys& keys = decode.keys;
  return stride > 1 && context.generation == kHopper && keys.selected == nullptr &&
         !keys.parts.used() && keys.rows > kMostFusedRows &&
         decode.partials.heads * stride > kDecodeHeads && stride <= decode.partials.max_workers;
}

// Makes one row of each chain, with the heads of all its tokens, so that its cache is read once.
// Queries and results keep their places in memory.
void fold_chains(const Context& context, DecodeParams& decode) {
  const int tokens = context.batch.chain_stride;
  SplitKvResults& partials = decode.partials;
  decode.token_heads = partials.heads;
  decode.query_cols *= tokens;
  decode.keys.rows /= tokens;
  decode.keys.sequences = context.chains.sequences;
  partials.sharers = partials.heads *= tokens;
  partials.max_workers /= tokens;
}

// For rows whose absorbed queries are in the scratch memory.
void attend_absorbed(const Context& context, const op::MlaAttention& op,
                     const LatentScratch& scratch, Range rows, bool decoding) {
  const int count = static_cast<int>(rows.size());
  AttendedKeys keys{count,
                    decoding ? context.device_batch.sequences + rows.begin : nullptr,
                    context.device_batch.pages,
                    scratch.selected,
                    top_k_of(context.program, op),
                    scratch.parts};
  if (!decoding) keys.parts.most_shift = 0;  // A prompt's rows are many, so each is one part.
  if (!DeepSeekHeads::fits(op)) keys.positions = context.device_batch.positions + rows.begin;
  if (op.selection.valid()) {
    const int sequences =
        static_cast<int>(decoding ? rows.end : std::ssize(context.batch.sequences));
    launch(context, locate_kernel, {dim3(count), dim3(kLocateThreads)},
           Selection{context.data<int32_t>(op.selection), keys.limit, static_cast<int>(rows.begin),
                     sequences, scratch.selected},
           context.device_batch, context.stamp);
  }
  DecodeParams decode{scratch.queries,
                      op.heads * kMlaCacheDim,
                      Plane::of(context, op.cache),
                      keys,
                      base2_scale(op.softmax_scale),
                      scratch.partials,
                      Plane::of_rotated_keys(context, op)};
  decode.partials.merged = count > kMostFusedRows || keys.parts.used() ? scratch.queries : nullptr;
  decode.partials.merged_stride = kMlaCacheDim;
  if (folds_chains(context, decode)) fold_chains(context, decode);
  const bool wide = decode.partials.heads > kDecodeHeads && context.generation == kHopper;
  (wide ? attend_latents_wide : attend_latents)(context, decode);
  merge_and_project(context, op, rows, decode);
}

void attend_prompts(const Context& context, const op::MlaAttention& op) {
  const PromptScratch scratch(context.scratch, context.program, context.limits, op);
  PromptParams prompt{.queries = context.data<bf16>(op.q),
                      .query_cols = context.cols(op.q),
                      .cache = Plane::of_rotated_keys(context, op),
                      .out = context.data<bf16>(op.out),
                      .heads = op.heads,
                      .scale = base2_scale(op.softmax_scale),
                      .expanded = scratch.expanded,
                      .carried_out = scratch.carried_out,
                      .carried_weights = scratch.carried_weights};
  const HeadPasses passes = plan_passes(context.batch, op.heads, scratch.key_rows,
                                        top_k_of(context.program, op), context.multiprocessors);
  for (const Range heads : cut_evenly({0, op.heads}, passes.heads)) {
    prompt.first_head = static_cast<int>(heads.begin);
    prompt.end_head = static_cast<int>(heads.end);
    for (const PromptLaunch& piece : passes.pieces) {
      expand_latents(context, op, piece, heads, scratch.expanded);
      attend_expanded(context, prompt, piece);
    }
  }
}

}  // namespace

int64_t scratch_bytes(const Program& program, const Limits& limits, const op::MlaAttention& op) {
  return std::max(LatentScratch(nullptr, program, limits, op).layout.bytes(),
                  PromptScratch(nullptr, program, limits, op).layout.bytes());
}

void run(const Context& context, const op::MlaAttention& op) {
  const int decoding = decode_rows(context.batch);
  const LatentScratch scratch(context.scratch, context.program, context.limits, op);
  const std::vector<Range> runs = cut_evenly({0, decoding}, scratch.parts.rows_at_once);
  const bool in_runs = runs.size() > 1;
  store_and_absorb(context, op, in_runs ? 0 : decoding, scratch.queries);
  for (const Range rows : runs) {
    if (in_runs) absorb_rotated(context, op, rows, scratch.queries);
    attend_absorbed(context, op, scratch, rows, /*decoding=*/true);
  }
  const int32_t expanded = DeepSeekHeads::fits(op) ? top_k_of(context.program, op) : 0;
  if (expanded > 0) attend_prompts(context, op);
  for (const Range rows : selecting_runs(context.batch, expanded, scratch.rows)) {
    absorb_rotated(context, op, rows, scratch.queries);
    attend_absorbed(context, op, scratch, rows, /*decoding=*/false);
  }
}

}  // namespace lockstep::cuda
