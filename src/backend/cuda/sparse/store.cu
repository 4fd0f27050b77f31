#include "backend/cuda/attention/rope.cuh"
#include "backend/cuda/attention/work.h"
#include "backend/cuda/sparse/stages.h"

namespace lockstep::cuda {
namespace {

using QueryPart = HeadPart<kRopeDim>;
using Turns = float2[kRopeDim / 2];

// One warp for the key, after those for the queries.
constexpr int kQueryThreads = kMostIndexHeads * QueryPart::kThreads;
constexpr int kThreads = kQueryThreads + kWarpSize;

struct NewTokens {
  bf16* q;
  const bf16* k;  // From k_column on.
  int k_cols;
  const float* k_norm;
  const float* k_bias;
  bf16* cache;
  int32_t* selection;
  Rope rope;
  int heads;
  int top_k;
  float epsilon;
};

__device__ void store_key(const NewTokens& tokens, const Turns& turns, const bf16* key,
                          bf16* cached) {
  constexpr int kOwn = kIndexDim / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  // A lane's first two values are the pair that has its number.
  const auto column = [&](int i) {
    return tokens.rope.adjacent_pairs ? i / 2 * kRopeDim + 2 * lane + i % 2 : i * kWarpSize + lane;
  };
  float values[kOwn];
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) sum += values[i] = __bfloat162float(key[column(i)]);
  const float mean = warp_sum(sum) / kIndexDim;
  float squares = 0;
  for (const float value : values) squares += (value - mean) * (value - mean);
  const float factor = rsqrtf(warp_sum(squares) / kIndexDim + tokens.epsilon);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    values[i] = (values[i] - mean) * factor * tokens.k_norm[column(i)] + tokens.k_bias[column(i)];
  }
  Rope::turn(values[0], values[1], turns[lane]);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) cached[column(i)] = __float2bfloat16(values[i]);
}

__global__ __launch_bounds__(kThreads) void store_index_kernel(const NewTokens tokens,
                                                               const DeviceBatch batch,
                                                               Stamp stamp) {
  __shared__ Turns turns;
  let_next_kernel_start();
  const int64_t token = blockIdx.x;
  const int64_t cache_row = batch.cache_rows[token];
  const int visible = visible_positions(batch, token);
  tokens.rope.tabulate(turns, batch.positions[token]);
  enter_op(stamp);

  if (threadIdx.x >= kQueryThreads) {
    if (cache_row < 0) return;
    store_key(tokens, turns, tokens.k + token * tokens.k_cols,
              tokens.cache + cache_row * kIndexDim);
  } else if (visible <= tokens.top_k) {
    for (int i = threadIdx.x; i < tokens.top_k; i += kQueryThreads) {
      tokens.selection[token * tokens.top_k + i] = i < visible ? i : -1;
    }
  } else if (const int head = threadIdx.x / QueryPart::kThreads; head < tokens.heads) {
    bf16* query = tokens.q + (token * tokens.heads + head) * kIndexDim;
    QueryPart part(tokens.rope, query);
    part.rotate(turns);
    part.store(query);
  }
}

}  // namespace

void store_index_keys(const Context& context, const op::Indexer& op) {
  const NewTokens tokens{.q = context.data<bf16>(op.q),
                         .k = context.data<bf16>(op.k) + op.k_column,
                         .k_cols = context.cols(op.k),
                         .k_norm = context.data<float>(op.k_norm),
                         .k_bias = context.data<float>(op.k_bias),
                         .cache = context.data<bf16>(op.cache),
                         .selection = context.data<int32_t>(op.selection),
                         .rope = {context, op.rope},
                         .heads = op.heads,
                         .top_k = context.cols(op.selection),
                         .epsilon = op.epsilon};
  launch(context, store_index_kernel, {dim3(context.rows(op.q)), dim3(kThreads)}, tokens,
         context.device_batch, context.stamp);
}

}  // namespace lockstep::cuda
