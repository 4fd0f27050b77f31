#pragma once

#include <optional>

#include "backend/cuda/attention/compressor.cuh"
#include "backend/cuda/attention/decode.cuh"
#include "backend/cuda/attention/vectors.cuh"
#include "plan/speculation.h"

// What the kernels of op::CompressedAttention share.
namespace lockstep::cuda {

// The op with its buffers resolved.
struct CompressedLayer {
  StepRows step;
  VectorSources vectors;
  WindowRows recent;
  Compressor<kVectorDim> compressor;
  const int32_t* selection;  // Optional; [rows, most_entries]
  int window;
  int most_entries;
  int page_shift;  // The logarithm of a page's entries.
  const bf16* q;
  const bf16* kv;
  int kv_cols;
  const float* kv_norm;
  const float* sinks;
  bf16* out;
  Rope rope;
  int heads;
  float scale;  // From base2_scale().
  float epsilon;
  // Every row decodes, after at most a chain of drafts. Then the window has rows for them all, and
  // VectorSources::kNew is not used.
  bool decoding;

  constexpr int most_vectors() const { return window + most_entries; }
  // Then one row may have many times the work of the others.
  constexpr bool has_long_lists() const { return most_vectors() > 2048; }

  // The positions that a row sees, or 0 for padding.
  __device__ int seen(int row) const {
    if (step.block_rows > 0) return step.batch.sequences[row / step.block_rows].context;
    return (step.batch.positions[row] + 1) * (step.batch.cache_rows[row] >= 0);  // Both at once.
  }
  __device__ int recent_count(int seen) const { return min(window, seen); }
  __device__ int entry_count(int seen) const {
    return min(most_entries, seen >> compressor.shift());
  }
};

// A run of the step's rows, and how their lists of vectors are cut into parts. Each part has a slot
// for its result.
struct SplitRows {
  int first = 0;
  int count = 0;
  int own_slots = 1;     // Of each row.
  int shared_slots = 0;  // Further ones, in proportion to the lists. For at most kMostSplitRows.
  int least_shift = 5;   // A list has at most a part for each 2^least_shift keys. Whole tiles.
  bool stores = false;   // No earlier kernel has stored the rows. Only for decoding.

  constexpr int slots() const { return count * own_slots + shared_slots; }
  constexpr bool splits() const { return slots() > count; }
};

// Writes the output of each row that is one part, and the partial results of the others. If
// `may_share`, it chooses the shared slots that fill the GPU. Returns the rows as it has cut them.
SplitRows attend_parts(const Context& context, const CompressedLayer& layer, SplitRows rows,
                       bool may_share, const SplitKvResults& partials);

// For an op::CompressedIndexer: the op after it, if the kernel that selects is to call
// store_token() for that. There the work takes no time of its own.
std::optional<CompressedLayer> attention_stored_by_indexer(const Context& context);

// A block of kVectorThreads stores what a token adds to the cache. It may do the same for the
// chain of drafts before the token, for which it then need not wait: all write the same bits.
class NewVectors {
 public:
  static constexpr int kMostRows = 1 + kMaxDraftRounds;

  struct Row {
    Compressor<kVectorDim>::Task task;
    Turns turns;
    int recent_row;
    float4 squares[2][kSlices / 4];  // Of its entry and its vector, slice by slice.
  };

  // It may be made before enter_op(). `rows` is shared memory for `count` of them.
  __device__ NewVectors(const CompressedLayer& layer, const TokenPlace& token, Row* rows, int count)
      : layer_(layer), token_(token), rows_(rows), count_(count) {
    static_assert(kMostRows <= kSlices);
    if (count == 0) return;
    vector_weight_ = reinterpret_cast<const float2*>(layer.kv_norm)[threadIdx.x];
    if (layer.compressor.exists()) {
      entry_weight_ = reinterpret_cast<const float2*>(layer.compressor.norm())[threadIdx.x];
      // From the other end, so that for few rows both kinds of work have their own warps.
      if (const int back = kSlices - 1 - own_slice(); back < count)
        layer.compressor.plan(rows[back].task, layer.step, token.earlier(back), layer.rope);
    }
    if (const int back = own_slice(); back < count) {
      rows[back].turns[lane()] = layer.rope.turn_of(lane(), token.position - back);
      rows[back].recent_row =
          layer.step.block_rows > 0 ? -1 : layer.recent.row(token.pages, token.position - back);
    }
    __syncthreads();
  }

  // The vectors and entries, but not what Compressor::keep() does.
  __device__ void store() const {
    const VectorPlanes* planes = layer_.vectors.planes;
    uint32_t next = count_ > 0 ? load_vector(0) : 0;
#pragma unroll 1
    for (int back = 0; back < count_; ++back) {
      Row& row = rows_[back];
      const float2 own = unpack_bf16(next);
      if (back + 1 < count_) next = load_vector(back + 1);
      if (layer_.compressor.exists() && row.task.entry_row >= 0) {
        const float2 mean = layer_.compressor.pool(row.task, 2 * threadIdx.x);
        planes[VectorSources::kEntries].store(
            row.task.entry_row, finish(mean, entry_weight_, row.task.turns, row.squares[0]));
      }
      const CachedPair vector = finish(own, vector_weight_, row.turns, row.squares[1]);
      if (!layer_.decoding) planes[VectorSources::kNew].store(token_.row - back, vector);
      if (row.recent_row >= 0) planes[VectorSources::kRecent].store(row.recent_row, vector);
    }
  }

 private:
  __device__ uint32_t load_vector(int back) const {
    const bf16* vector = layer_.kv + int64_t{token_.row - back} * layer_.kv_cols;
    return reinterpret_cast<const uint32_t*>(vector)[threadIdx.x];
  }

  // Normalises, rotates and rounds.
  __device__ CachedPair finish(float2 pair, float2 weight, const Turns& turns,
                               float4 (&squares)[kSlices / 4]) const {
    const float own = warp_sum(pair.x * pair.x + pair.y * pair.y);
    if (lane() == 0) reinterpret_cast<float*>(squares)[own_slice()] = own;
    __syncthreads();
    const float factor = norm_factor(squares, layer_.epsilon);
    pair = {pair.x * factor * weight.x, pair.y * factor * weight.y};
    if (has_rotated_slice()) Rope::turn(pair.x, pair.y, turns[lane()]);
    return {pair, layer_.vectors.is_fp8()};
  }

  const CompressedLayer& layer_;
  const TokenPlace& token_;
  Row* rows_;
  int count_;
  float2 vector_weight_ = {};
  float2 entry_weight_ = {};
};

// A block of kVectorThreads calls it for one of the step's rows, in place of enter_op().
__device__ inline void store_token(const CompressedLayer& layer, int row, Stamp stamp) {
  __shared__ NewVectors::Row planned;
  if (layer.seen(row) == 0) return enter_op(stamp);
  const TokenPlace token =
      layer.step.block_rows > 0 ? TokenPlace(layer.step.batch, row) : TokenPlace(layer.step, row);
  const int64_t kept_row = layer.compressor.kept_row(token);
  const NewVectors fresh(layer, token, &planned, 1);
  enter_op(stamp);
  fresh.store();
  layer.compressor.keep(row, kept_row, threadIdx.x, kVectorThreads);
}

}  // namespace lockstep::cuda
