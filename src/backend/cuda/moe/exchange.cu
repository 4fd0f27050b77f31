#include "backend/cuda/launch.cuh"
#include "backend/cuda/moe/exchange.h"
#include "base/range.h"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 256;

struct Choices {
  const int32_t* experts;
  int32_t* places;
  int32_t* counts;
  int top_k;
  int expert_count;
  Range share;
};

// A block finds the rows of one member, in order. The first pass counts them, and the second, which
// can then see where the member's rows begin, numbers them.
template <bool kNumbering>
__global__ void find_rows(Choices choices, Stamp stamp) {
  __shared__ int warp_rows[kThreads / kWarpSize];
  enter_op(stamp);
  const int member = blockIdx.x;
  const int warp = threadIdx.x / kWarpSize;
  const Range held = split(choices.expert_count, gridDim.x, member);
  int next = 0;
  for (int earlier = 0; kNumbering && earlier < member; ++earlier) next += choices.counts[earlier];

  for (int64_t first = choices.share.begin; first < choices.share.end; first += kThreads) {
    const int64_t row = first + threadIdx.x;
    int choice = -1;
    for (int j = choices.top_k - 1; j >= 0 && row < choices.share.end; --j) {
      if (!held.contains(choices.experts[row * choices.top_k + j])) continue;
      if (kNumbering) choices.places[row * choices.top_k + j] = -1;
      choice = j;
    }
    const unsigned takers = __ballot_sync(kWholeWarp, choice >= 0);
    if (threadIdx.x % kWarpSize == 0) warp_rows[warp] = __popc(takers);
    __syncthreads();
    int place = next + __popc(takers & ((1U << threadIdx.x % kWarpSize) - 1));
    for (int w = 0; w < kThreads / kWarpSize; ++w) {
      place += w < warp ? warp_rows[w] : 0;
      next += warp_rows[w];
    }
    if (kNumbering && choice >= 0) choices.places[row * choices.top_k + choice] = place;
    __syncthreads();
  }
  if (!kNumbering && threadIdx.x == 0) choices.counts[member] = next;
}

struct Parcels {
  const uint4* in;
  const float* weights;
  uint4* sent;
  int32_t* sent_experts;
  float* sent_weights;
  int pieces;  // Of 16 bytes, in a row.
};

// A block takes one token.
__global__ void copy_rows(Choices choices, Parcels parcels, Stamp stamp) {
  enter_op(stamp);
  const int64_t row = blockIdx.x;
  const int top_k = choices.top_k;
  if (!choices.share.contains(row)) {
    for (int j = threadIdx.x; j < top_k; j += kThreads) choices.places[row * top_k + j] = -1;
    return;
  }
  for (int j = 0; j < top_k; ++j) {
    const int64_t place = choices.places[row * top_k + j];
    if (place < 0) continue;
    for (int i = threadIdx.x; i < parcels.pieces; i += kThreads) {
      parcels.sent[place * parcels.pieces + i] = parcels.in[row * parcels.pieces + i];
    }
    for (int i = threadIdx.x; i < top_k; i += kThreads) {
      parcels.sent_experts[place * top_k + i] = choices.experts[row * top_k + i];
      parcels.sent_weights[place * top_k + i] = parcels.weights[row * top_k + i];
    }
  }
}

__global__ void add_returned(const uint4* returned, const int32_t* places, int top_k, uint4* out,
                             int pieces, Stamp stamp) {
  enter_op(stamp);
  const int64_t row = blockIdx.x;
  for (int i = threadIdx.x; i < pieces; i += kThreads) {
    float sum[8];
    unpack_bf16(out[row * pieces + i], sum);
    for (int j = 0; j < top_k; ++j) {
      const int64_t place = places[row * top_k + j];
      if (place < 0) continue;
      float term[8];
      unpack_bf16(returned[place * pieces + i], term);
#pragma unroll
      for (int k = 0; k < 8; ++k) sum[k] += term[k];
    }
    out[row * pieces + i] = pack_bf16(sum);
  }
}

}  // namespace

void run(const Context& context, const op::Pack& op) {
  const Choices choices{.experts = context.data<int32_t>(op.experts),
                        .places = context.data<int32_t>(op.places),
                        .counts = context.data<int32_t>(op.counts),
                        .top_k = context.cols(op.experts),
                        .expert_count = op.expert_count,
                        .share = split(context.rows(op.in), op.shares, op.share)};
  const LaunchDims by_member{dim3(context.cols(op.counts)), dim3(kThreads)};
  launch(context, find_rows<false>, by_member, choices, context.stamp);
  launch(context, find_rows<true>, by_member, choices, context.stamp);
  const Parcels parcels{.in = context.data<uint4>(op.in),
                        .weights = context.data<float>(op.weights),
                        .sent = context.data<uint4>(op.sent),
                        .sent_experts = context.data<int32_t>(op.sent_experts),
                        .sent_weights = context.data<float>(op.sent_weights),
                        .pieces = context.cols(op.in) / 8};
  launch(context, copy_rows, {dim3(context.rows(op.in)), dim3(kThreads)}, choices, parcels,
         context.stamp);
}

void run(const Context& context, const op::Unpack& op) {
  launch(context, add_returned, {dim3(context.rows(op.out)), dim3(kThreads)},
         context.data<uint4>(op.returned), context.data<int32_t>(op.places),
         context.cols(op.places), context.data<uint4>(op.out), context.cols(op.out) / 8,
         context.stamp);
}

}  // namespace lockstep::cuda
