#include "backend/cuda/attention/attention.h"
#include "backend/cuda/attention/decode.cuh"
#include "backend/cuda/attention/prompt.cuh"
#include "backend/cuda/attention/rope.cuh"

// op::GqaAttention: stores the new tokens, then runs decode.cu for decode rows and prompt.cu for
// prompts. The store kernel normalises and rotates queries and keys, and writes the cache.
//   Tiles: a block takes 256 threads' worth of one token's heads.
//   Warps: all alike; head_dim / 16 neighbouring threads share a head.
//   Bound: launch latency when decoding, and memory for prompts.
namespace lockstep::cuda {
namespace {

constexpr int kThreads = 256;

struct NewTokens {
  bf16* qkv;
  int qkv_cols;
  const float* q_norm;
  const float* k_norm;
  Plane cache;
  Rope rope;
  int heads;
  int kv_heads;
  float epsilon;
};

// Rotates the queries in place and caches the keys and values. The grid is [tokens, runs of heads].
template <int kDim>
__global__ __launch_bounds__(kThreads) void store_kernel(const NewTokens tokens,
                                                         const DeviceBatch batch, Stamp stamp) {
  __shared__ float2 turns[kDim / 2];
  let_next_kernel_start();
  const int token = blockIdx.x;
  const int64_t cache_row = batch.cache_rows[token];
  tokens.rope.tabulate(turns, batch.positions[token]);
  enter_op(stamp);
  if (cache_row < 0) return;

  const int all_heads = tokens.heads + 2 * tokens.kv_heads;
  const int head = (blockIdx.y * kThreads + threadIdx.x) / HeadPart<kDim>::kThreads;
  const bool is_query = head < tokens.heads;
  // Spare threads follow the last head, whose values nobody overwrites.
  bf16* source = tokens.qkv + int64_t{token} * tokens.qkv_cols + min(head, all_heads - 1) * kDim;
  const HeadPart<kDim> plain(tokens.rope, source);
  HeadPart<kDim> turned = plain;
  if (tokens.q_norm != nullptr) {
    turned.normalise(is_query ? tokens.q_norm : tokens.k_norm, tokens.epsilon);
  }
  turned.rotate(turns);

  if (is_query) return turned.store(source);
  const int col = (head - tokens.heads) * kDim;
  if (head < tokens.heads + tokens.kv_heads) {
    turned.store(tokens.cache, cache_row, col);
  } else if (head < all_heads) {
    plain.store(tokens.cache, cache_row, col);
  }
}

void store_tokens(const Context& context, const op::GqaAttention& op) {
  const NewTokens tokens{.qkv = context.data<bf16>(op.qkv),
                         .qkv_cols = context.cols(op.qkv),
                         .q_norm = context.data<float>(op.q_norm),
                         .k_norm = context.data<float>(op.k_norm),
                         .cache = Plane::of(context, op.cache),
                         .rope = {context, op.rope},
                         .heads = op.heads,
                         .kv_heads = op.kv_heads,
                         .epsilon = op.epsilon};
  const dim3 grid(context.rows(op.qkv), ceil_div(tokens.qkv_cols / 16, kThreads));
  launch(context, op.head_dim == 64 ? store_kernel<64> : store_kernel<128>, {grid, dim3(kThreads)},
         tokens, context.device_batch, context.stamp);
}

FixedParts parts_of(const Program& program, const Limits& limits, const op::GqaAttention& op) {
  return FixedParts::of(program, limits, op.heads, op.heads / op.kv_heads, op.head_dim);
}

}  // namespace

int64_t scratch_bytes(const Program& program, const Limits& limits, const op::GqaAttention& op) {
  ScratchLayout scratch;
  SplitKvResults(scratch, limits.max_decode_rows(), op.heads, op.kv_heads, op.head_dim,
                 parts_of(program, limits, op));
  return scratch.bytes();
}

void run(const Context& context, const op::GqaAttention& op) {
  store_tokens(context, op);
  const bf16* queries = context.data<bf16>(op.qkv);
  const Plane cache = Plane::of(context, op.cache);
  bf16* out = context.data<bf16>(op.out);
  const float scale = base2_scale(op.softmax_scale);

  const FixedParts parts = parts_of(context.program, context.limits, op);
  for (const Range rows : cut_evenly({0, decode_rows(context.batch)}, parts.rows_at_once)) {
    ScratchLayout scratch(context.scratch);
    SplitKvResults partials(scratch, context.limits.max_decode_rows(), op.heads, op.kv_heads,
                            op.head_dim, parts);
    partials.merged = out + rows.begin * context.cols(op.out);
    partials.merged_stride = op.head_dim;
    const AttendedKeys keys{.rows = static_cast<int>(rows.size()),
                            .sequences = context.device_batch.sequences + rows.begin,
                            .pages = context.device_batch.pages,
                            .parts = parts};
    const DecodeParams decode{queries + rows.begin * context.cols(op.qkv),
                              context.cols(op.qkv),
                              cache,
                              keys,
                              scale,
                              partials};
    attend_groups(context, decode);
    merge_partials(context, decode);
  }
  const PromptParams prompt{queries, context.cols(op.qkv), cache, out, op.heads, scale};
  for (const PromptLaunch& piece : cut_into_pieces(context.batch, kNoLimit, kNoLimit)) {
    attend_paged(context, prompt, piece, op.head_dim);
  }
}

}  // namespace lockstep::cuda
