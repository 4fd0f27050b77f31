// The two ends of a counted exchange: laying out rows by the member that gets them, and adding up
// what returns. A block of 8 warps takes one member or one token, and a thread 16 bytes at a time.
// Both are bound by the rows' bytes.
#include "backend/cuda/launch.cuh"
#include "backend/cuda/moe/exchange.h"
#include "backend/cuda/moe/numbering.cuh"
#include "base/range.h"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 256;

struct Choices {
  const int32_t* experts;
  int32_t* places;
  int32_t* counts;
  int top_k;
  int first_expert;
  int expert_count;
  Range share;
};

// A block finds the rows of one member, in order. The first pass counts them, and the second, which
// can then see where the member's rows begin, numbers them.
template <bool kNumbering>
__global__ void find_rows(Choices choices, Stamp stamp) {
  enter_op(stamp);
  const int member = blockIdx.x;
  const Range held = split(choices.expert_count, gridDim.x, member);
  int next = 0;
  for (int earlier = 0; kNumbering && earlier < member; ++earlier) next += choices.counts[earlier];

  for (int64_t first = choices.share.begin; first < choices.share.end; first += kThreads) {
    const int64_t row = first + threadIdx.x;
    int choice = -1;
    for (int j = choices.top_k - 1; j >= 0 && row < choices.share.end; --j) {
      const int expert = choices.experts[row * choices.top_k + j] - choices.first_expert;
      // The first member's block also answers for the choices of no member.
      const bool unheld = member == 0 && (expert < 0 || expert >= choices.expert_count);
      if (kNumbering && (unheld || held.contains(expert)))
        choices.places[row * choices.top_k + j] = -1;
      if (held.contains(expert)) choice = j;
    }
    const int place = take_place<kThreads>(choice >= 0, next);
    if (kNumbering && choice >= 0) choices.places[row * choices.top_k + choice] = place;
  }
  if (!kNumbering && threadIdx.x == 0) choices.counts[member] = next;
}

struct SentRows {
  const uint4* in;
  const float* weights;
  uint4* sent;
  int32_t* sent_experts;
  float* sent_weights;
  int pieces;  // Of 16 bytes, in a row.
};

// A block takes one token.
__global__ void copy_rows(Choices choices, SentRows rows, Stamp stamp) {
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
    for (int i = threadIdx.x; i < rows.pieces; i += kThreads) {
      rows.sent[place * rows.pieces + i] = rows.in[row * rows.pieces + i];
    }
    for (int i = threadIdx.x; i < top_k; i += kThreads) {
      rows.sent_experts[place * top_k + i] = choices.experts[row * top_k + i];
      rows.sent_weights[place * top_k + i] = rows.weights[row * top_k + i];
    }
  }
}

// The grid is [rows, runs of pieces].
__global__ void add_returned(const uint4* returned, const int32_t* places, int top_k, uint4* out,
                             int pieces, Stamp stamp) {
  constexpr int kAtOnce = 8;  // Loads in flight together.
  enter_op(stamp);
  const int64_t row = blockIdx.x;
  const int piece = blockIdx.y * kThreads + threadIdx.x;
  if (piece >= pieces) return;
  float sum[8];
  unpack_bf16(out[row * pieces + piece], sum);
  for (int first = 0; first < top_k; first += kAtOnce) {
    int64_t sources[kAtOnce];
    uint4 terms[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      sources[j] = first + j < top_k ? places[row * top_k + first + j] : -1;
      terms[j] = sources[j] >= 0 ? returned[sources[j] * pieces + piece] : uint4{};
    }
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      float term[8];
      unpack_bf16(terms[j], term);
#pragma unroll
      for (int k = 0; k < 8 && sources[j] >= 0; ++k) sum[k] += term[k];
    }
  }
  out[row * pieces + piece] = pack_bf16(sum);
}

}  // namespace

void run(const Context& context, const op::Pack& op) {
  const Choices choices{.experts = context.data<int32_t>(op.experts),
                        .places = context.data<int32_t>(op.places),
                        .counts = context.data<int32_t>(op.counts),
                        .top_k = context.cols(op.experts),
                        .first_expert = op.first_expert,
                        .expert_count = op.expert_count,
                        .share = split(context.rows(op.in), op.shares, op.share)};
  const LaunchDims by_member{dim3(context.cols(op.counts)), dim3(kThreads)};
  launch(context, find_rows<false>, by_member, choices, context.stamp);
  launch(context, find_rows<true>, by_member, choices, context.stamp);
  const SentRows rows{.in = context.data<uint4>(op.in),
                      .weights = context.data<float>(op.weights),
                      .sent = context.data<uint4>(op.sent),
                      .sent_experts = context.data<int32_t>(op.sent_experts),
                      .sent_weights = context.data<float>(op.sent_weights),
                      .pieces = context.cols(op.in) / 8};
  launch(context, copy_rows, {dim3(context.rows(op.in)), dim3(kThreads)}, choices, rows,
         context.stamp);
}

void run(const Context& context, const op::Unpack& op) {
  launch(context, add_returned,
         {dim3(context.rows(op.out), ceil_div(context.cols(op.out) / 8, kThreads)), dim3(kThreads)},
         context.data<uint4>(op.returned), context.data<int32_t>(op.places),
         context.cols(op.places), context.data<uint4>(op.out), context.cols(op.out) / 8,
         context.stamp);
}

}  // namespace lockstep::cuda
