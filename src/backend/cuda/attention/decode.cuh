#pragma once

#include "backend/cuda/attention/plane.cuh"
#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/attention/work.h"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/scratch.h"

// Split-KV attention for rows that each have keys of their own. The keys of all rows are shared out
// evenly among a fixed number of blocks. A block leaves a partial result for each row of which it
// had only a part, and a later kernel merges them in a fixed order. With FixedParts, a block
// takes those parts that begin in its share.
namespace lockstep::cuda {

// The cached tokens that each row attends to: its sequence's, or those selected for it.
struct AttendedKeys {
  int rows = 0;
  const Sequence* sequences = nullptr;  // One for each row. Null for a prompt's rows.
  const int32_t* pages = nullptr;
  const int32_t* selected = nullptr;  // Optional; [rows, limit]: rows of the cache.
  int limit = kNoLimit;
  FixedParts parts;
  const int32_t* positions = nullptr;  // Of a prompt's rows. Null if every one has `limit` keys.

  // 0 for padding.
  __device__ int count(int row) const {
    if (sequences != nullptr) return min(limit, sequences[row].context);
    return positions == nullptr ? limit : min(limit, positions[row] + 1);
  }
};

struct SplitKvResults {
  SplitKvResults(ScratchLayout& scratch, int rows, int heads, int kv_heads, int value_dim,
                 const FixedParts& parts);

  int heads;
  int sharers;  // Consecutive heads that read the same keys.
  int runs;     // Of at most kDecodeHeads sharers each, which together cover the heads.
  int value_dim;
  int max_workers;     // Blocks that may share the keys of one run.
  bf16* outputs;       // [slots, heads, value_dim]
  float* log_weights;  // [slots, heads]: log2 of the sum of the slot's exponentials.
  int2* slots;         // [rows]: the first and the last. Not written for padding.
  // The attention itself, [rows, heads, merged_stride]. A row with one slot goes straight here,
  // unless this is null.
  bf16* merged = nullptr;
  int merged_stride = 0;

  // Eight columns of a head's attention. kWays lanes, evenly spread over the warp, ask for the
  // same ones and share the work; the whole warp calls it.
  template <int kWays>
  __device__ void merge(float (&sums)[8], bool padding, int row, int head, int column) const;
};

struct DecodeParams {
  const bf16* queries;  // [rows, query_cols]; a head is as wide as a key.
  int query_cols;
  Plane cache;
  AttendedKeys keys;
  float scale;  // From base2_scale().
  SplitKvResults partials;
  Plane rotated_keys;  // Only for latent attention.
  // Only for attend_latents_wide(). Unless 0, a row is a chain of drafts, whose tokens lie side by
  // side as runs of so many heads. Each sees one key more than the token before it.
  int token_heads = 0;

  // Calls visit(first, bytes) for each stretch of memory that holds `rows` tokens from `row` on.
  template <class Value, class Visit>
  __device__ void for_latent_spans(int64_t row, int rows, Visit visit) const {
    visit(cache.at<Value>(row), rows * cache.cols * int{sizeof(Value)});
    if constexpr (std::is_same_v<Value, fp8>) {
      visit(cache.scale_at(row), rows * cache.scale_cols * int{sizeof(float)});
      visit(rotated_keys.at<bf16>(row), rows * kRopeDim * int{sizeof(bf16)});
    }
  }
};

// A key is a latent followed by a rotated key, and a value is the latent alone.
void attend_latents(const Context& context, const DecodeParams& decode);
// The same, for more than kDecodeHeads heads, on Hopper.
void attend_latents_wide(const Context& context, const DecodeParams& decode);
// Each group of sharers has keys and values of its own, as op::GqaAttention caches them.
void attend_groups(const Context& context, const DecodeParams& decode);

// For a kernel that merges: the grid is [rows, blocks that share a row's columns].
struct MergeGeometry {
  static constexpr int kThreads = 256;

  int ways;
  dim3 grid;

  explicit MergeGeometry(const DecodeParams& decode);

  // Calls visit(head, column) for this thread's pieces of eight columns, as merge() wants them.
  template <int kWays, class Visit>
  static __device__ void for_own_pieces(const SplitKvResults& partials, Visit visit) {
    constexpr int kLanes = kWarpSize / kWays;
    const int warp = (blockIdx.y * kThreads + threadIdx.x) / kWarpSize;
    for (int col = (warp * kLanes + threadIdx.x % kLanes) * 8;
         col < partials.heads * partials.value_dim; col += gridDim.y * kThreads / kWays * 8) {
      visit(col / partials.value_dim, col % partials.value_dim);
    }
  }
};

// Completes partials.merged.
void merge_partials(const Context& context, const DecodeParams& decode);

template <int kWays>
__device__ void SplitKvResults::merge(float (&sums)[8], bool padding, int row, int head,
                                      int column) const {
  constexpr int kLanesApart = kWarpSize / kWays;
  constexpr int kInFlight = kWays == 1 ? 3 : 6;
  const int2 range = padding ? int2{0, -1} : slots[row];
  float top = -1e30F;  // Finite, so that a way without slots weighs zero and not NaN.
  float total = 0;
  const auto raise_top = [&](float to) {
    const float decay = power_of_two(top - to);
    top = to;
    total *= decay;
    for (float& sum : sums) sum *= decay;
  };
  for (float& sum : sums) sum = 0;

  for (int first = range.x + threadIdx.x % kWarpSize / kLanesApart; first <= range.y;
       first += kWays * kInFlight) {
    float logs[kInFlight];
    uint4 packed[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool present = first + i * kWays <= range.y;
      const int64_t at = int64_t{first + i * kWays} * heads + head;
      logs[i] = present ? log_weights[at] : -INFINITY;
      packed[i] =
          present ? *reinterpret_cast<const uint4*>(outputs + at * value_dim + column) : uint4{};
    }
    float best = top;
    for (const float log : logs) best = fmaxf(best, log);
    raise_top(best);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = power_of_two(logs[i] - top);
      float values[8];
      unpack_bf16(packed[i], values);
      total += weight;
      for (int j = 0; j < 8; ++j) sums[j] += weight * values[j];
    }
  }

#pragma unroll
  for (int step = kLanesApart; step < kWarpSize; step *= 2) {
    raise_top(fmaxf(top, __shfl_xor_sync(kWholeWarp, top, step)));
    total += __shfl_xor_sync(kWholeWarp, total, step);
    for (float& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, step);
  }
  const float factor = padding ? 0 : __fdividef(1, total);
  for (float& sum : sums) sum *= factor;
}

}  // namespace lockstep::cuda
