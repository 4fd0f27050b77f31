#pragma once

#include "backend/cuda/attention/products.cuh"
#include "backend/cuda/attention/prompt.cuh"
#include "backend/cuda/attention/softmax.cuh"

// What the two prompt kernels share: a block's queries, their softmax, and their results.
namespace lockstep::cuda {

inline constexpr int kPromptWarps = kPromptTileRows / 16;
// Blocks that run together should share keys in L2, so heads take turns in runs of this many.
inline constexpr int kHeadsTogether = 16;

// One of a segment's tiles of queries.
struct QueryRows {
  int first_row;
  int rows;  // 0 or less for the tile that only makes their number even.
  int first_position;
  int key_begin;
  int key_end;  // Of those that this segment has for it.

  __device__ QueryRows(const Segment& segment, int tile) : key_begin(segment.key_begin) {
    const Sequence& sequence = segment.sequence;
    const int skipped = (tile - segment.first_tile) * kPromptTileRows;
    first_row = sequence.first_row + skipped;
    rows = min(kPromptTileRows, sequence.length - skipped);
    first_position = sequence.context - sequence.length + skipped;
    key_end = min(segment.key_end, first_position + rows);
  }

  // 0 if an earlier segment held all that these queries see.
  __device__ int key_tiles() const {
    return rows > 0 ? max(0, (key_end - key_begin + kPromptKeys - 1) / kPromptKeys) : 0;
  }
  __device__ int first_key(int tile) const { return key_begin + tile * kPromptKeys; }
};

// The attention of one head for those rows, in the first kPromptWarps of a block. Tiles of keys
// begin at fixed positions, and a query that stops between segments resumes exactly as it was. So
// its result does not depend on how its prompt was cut.
template <int kValueDim>
class QueryTile : public QueryRows {
 public:
  RunningSoftmax<kValueDim> softmax;

  __device__ QueryTile(const PromptParams& prompt, const QueryRows& own, int head)
      : QueryRows(own), prompt_(prompt), head_(head) {}

  static __device__ int warp_row() { return threadIdx.x / kWarpSize * 16; }

  __device__ void resume() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(lane_row(half), rows - 1);
      const float2 weights = carried_weights(row);
      softmax.top[half] = weights.x;
      softmax.total[half] = weights.y;
#pragma unroll
      for (int block = 0; block < kValueDim / 8; ++block) {
        const float2 pair = carried(row)[4 * block];
        softmax.out[block][2 * half] = pair.x;
        softmax.out[block][2 * half + 1] = pair.y;
      }
    }
  }

  __device__ void weigh(float (&scores)[kPromptKeys / 8][4], int tile) {
    constexpr int kSlack = 6;  // So that after the first tiles, few need rescaling.
    const int first = first_key(tile);
    if (first + kPromptKeys > min(key_end, first_position + 1)) {
      hide_keys(scores, min(key_end, first_position + lane_row(0) + 1) - first,
                min(key_end, first_position + lane_row(1) + 1) - first);
      softmax.template weigh<kSlack>(scores, prompt_.scale);
    } else {
      softmax.template weigh<kSlack>(scores, prompt_.scale);
      // Keeps the branches apart. In one straight run of code with the wait for the values'
      // product, the assembler would put that wait first.
#pragma unroll
      for (int block = 0; block < kPromptKeys / 8; ++block) pin_registers(scores[block]);
    }
  }

  __device__ void rescale() {
    if (__any_sync(kWholeWarp, softmax.decay[0] != 1 || softmax.decay[1] != 1)) softmax.rescale();
  }

  __device__ bool has_later_keys() const { return key_end < first_position + rows; }

  __device__ void suspend() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(half);
      if (row >= rows) continue;
      carried_weights(row) = {softmax.top[half], softmax.total[half]};
#pragma unroll
      for (int block = 0; block < kValueDim / 8; ++block) {
        carried(row)[4 * block] = {softmax.out[block][2 * half], softmax.out[block][2 * half + 1]};
      }
    }
  }

  __device__ void store() {
    softmax.normalise();
    store_sums(softmax.out, prompt_.out + out_index(warp_row()) * kValueDim,
               prompt_.heads * kValueDim, rows - warp_row());
  }

 private:
  static __device__ int lane_row(int half) { return warp_row() + lane() / 4 + 8 * half; }
  __device__ int64_t out_index(int row) const {
    return int64_t{first_row + row} * prompt_.heads + head_;
  }
  __device__ float2* carried(int row) const {
    return reinterpret_cast<float2*>(prompt_.carried_out + out_index(row) * kValueDim) + lane() % 4;
  }
  __device__ float2& carried_weights(int row) const {
    return prompt_.carried_weights[out_index(row) * 4 + lane() % 4];
  }

  const PromptParams& prompt_;
  int head_;
};

}  // namespace lockstep::cuda
