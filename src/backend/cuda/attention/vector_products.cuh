#pragma once

#include "backend/cuda/attention/head_softmax.cuh"
#include "backend/cuda/attention/products.cuh"
#include "backend/cuda/attention/vector_tile.cuh"

// The two products of op::CompressedAttention, in two forms with one interface. The vectors are the
// left operands, so that nothing is wasted on eight heads and FP8 is widened in registers. Heads
// come in blocks of eight, and a lane's sums are for head 2 * (lane % 4) of each, and the next.
namespace lockstep::cuda {

// A warp's slice of head lane / 4 of each block: the pairs from VectorTile::scored_column() on.
template <int kBlocks>
struct Queries {
  alignas(16) uint32_t words[kBlocks][8];
};

// A warp's slice of the output, by the operands of VectorTile::load_values().
template <int kBlocks>
using SliceSums = float[4][kBlocks][4];

// Writes a lane's share of the scores of a key and the next, as finish(both) makes them.
template <int kBlocks, int kStride, class Finish>
__device__ void store_scores(const float (&sums)[kBlocks][4], float (&scores)[8 * kBlocks][kStride],
                             int key, Finish finish) {
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    *reinterpret_cast<float2*>(&scores[i / 2 * 8 + lane() % 4 * 2 + i % 2][key]) =
        finish(float2{sums[i / 2][i % 2], sums[i / 2][2 + i % 2]});
  }
}

// With mma.sync. Each warp scores its own slice, whose queries stay in its registers. An FP8 scale
// goes into the score, and into the weight.
template <class Cached, int kHeadCount>
class WarpProducts {
 public:
  static constexpr int kHeads = kHeadCount;
  static constexpr int kBlocks = kHeads / 8;
  static constexpr int kRoundTiles = 1;
  static constexpr int kStages = 3;
  static constexpr int kShares = kSlices;
  static constexpr bool kCompiled = true;

  using Tile = VectorTile<Cached>;
  using RotatedOperand = bf16;
  // The paddings spare the banks any conflict.
  using Scores = float[kHeads][kTileKeys + 4];
  struct alignas(16) Shared {
    bf16 bf16_weights[kHeads][kTileKeys + 8];
    f16 f16_weights[Tile::kFp8 ? kHeads : 1][kTileKeys + 8];
  };

  __device__ explicit WarpProducts(Shared& shared) : shared_(shared) {}

  __device__ void take(const Queries<kBlocks>& queries) { queries_ = queries; }

  __device__ void score(const Tile (&tiles)[1], Scores (&shares)[kShares]) const {
    if (in_fp8()) return score<Cached>(tiles[0], shares[own_slice()]);
    score<bf16>(tiles[0], shares[own_slice()]);
  }

  template <int kRun>
  __device__ void store_weights(int head, int key, const Run<float, kRun>& weights) const {
    reinterpret_cast<Run<bf16, kRun>&>(shared_.bf16_weights[head][key]) =
        weights.template as<bf16>();
    if constexpr (Tile::kFp8)
      reinterpret_cast<Run<f16, kRun>&>(shared_.f16_weights[head][key]) =
          weights.template as<f16>();
  }
  __device__ void publish_weights() const { __syncthreads(); }

  __device__ void add(const Tile (&tiles)[1], SliceSums<kBlocks>& out) const {
    if (in_fp8()) return add<Cached>(tiles[0], shared_.f16_weights, out);
    add<bf16>(tiles[0], shared_.bf16_weights, out);
  }

 private:
  static __device__ bool in_fp8() { return Tile::kFp8 && !has_rotated_slice(); }

  template <class Value>
  __device__ void score(const Tile& tile, Scores& scores) const {
    // All loads come before any store, which might alias them.
    float sums[2][kBlocks][4] = {};
    float2 factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t keys[4][4];
      tile.template load_keys<Value>(keys, own_slice(), 16 * half + Tile::scored_key());
      factors[half] = tile.factors_of(own_slice(), 16 * half + Tile::scored_key());
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) {
        const uint32_t* right = queries_.words[i % kBlocks] + i / kBlocks * 2;
        mma_as<LatentOperand<Value>>(sums[half][i % kBlocks], keys[i / kBlocks], right[0],
                                     right[1]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store_scores(sums[half], scores, 16 * half + Tile::scored_key(), [&](float2 sum) {
        const float2 factor = factors[half];
        return std::is_same_v<Value, fp8> ? float2{sum.x * factor.x, sum.y * factor.y}
                                          : float2{sum.x + factor.x, sum.y + factor.y};
      });
    }
  }

  template <class Value, class Weights>
  __device__ void add(const Tile& tile, const Weights& weights, SliceSums<kBlocks>& out) const {
    uint32_t right[kBlocks][4];  // For eight keys each.
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      load_matrices(right[block], shared_address(&weights[8 * block + lane() % 8][lane() / 8 * 8]));
      if constexpr (std::is_same_v<Value, fp8>) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          right[block][i] = multiply_f16(right[block][i], tile.value_scales(8 * i));
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t values[4][4];
      tile.template load_values<Value>(values, 16 * half);
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) {
        mma_as<LatentOperand<Value>>(out[i % 4][i / 4], values[i % 4], right[i / 4][2 * half],
                                     right[i / 4][2 * half + 1]);
      }
    }
  }

  Shared& shared_;
  Queries<kBlocks> queries_;
};

// With Hopper's wgmma, whose right operands wait in shared memory. A warpgroup scores half of the
// slices, and each of its warps 16 of the round's keys. All operands have one type, so an FP8 scale
// goes into the vector.
template <class Cached, int kHeadCount>
class WarpgroupProducts {
 public:
  static constexpr int kHeads = kHeadCount;
  static constexpr int kBlocks = kHeads / 8;
  static constexpr int kRoundTiles = kPanelCols / kTileKeys;
  static constexpr int kStages = sizeof(Cached) * kHeads <= 32 ? 3 : 2;
  static constexpr int kShares = kVectorThreads / kWarpgroupSize;
  static constexpr bool kCompiled = LOCKSTEP_HOPPER;

  using Tile = VectorTile<Cached>;
  using RotatedOperand = LatentOperand<Cached>;
  using Scores = float[kHeads][kPanelCols + 4];
  struct alignas(kTileAlignment) Shared {
    std::byte queries[Panels<kHeads>::bytes(kVectorDim)];  // In the order of Tile::load_keys().
    std::byte weights[Panels<kHeads>::bytes(kPanelCols)];
  };

  __device__ explicit WarpgroupProducts(Shared& shared) : shared_(shared) {}

  // A barrier must follow.
  __device__ void take(const Queries<kBlocks>& queries) const {
    const Panels<kHeads> slice = query_panels(own_slice());
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const uint32_t* words = queries.words[i / 2] + i % 2 * 4;
      store_matrices(slice.at(i / 2 * 8 + lane() % 8, i % 2 * 32 + lane() / 8 * 8),
                     {words[0], words[1], words[2], words[3]});
    }
    fence_async_proxy();
  }

  __device__ void score(const Tile (&tiles)[kRoundTiles], Scores (&shares)[kShares]) const {
    constexpr int kOwnSlices = kSlices / kShares;
    // Through a shuffle, so that the compiler knows that the whole warp agrees.
    const int warp = __shfl_sync(kWholeWarp, own_slice(), 0);
    const int first_slice = warp / kOwnSlices * kOwnSlices;
    const int own_key = warp % kOwnSlices * 16 + Tile::scored_key();
    const Tile& tile = tiles[own_key / kTileKeys];
    const int key = own_key % kTileKeys;
    float sums[kBlocks][4] = {};
#pragma unroll
    for (int i = 0; i < kOwnSlices; ++i) {
      const int slice = first_slice + i;
      uint32_t keys[4][4];
      if (!Tile::kFp8 || (i == kOwnSlices - 1 && slice == kSlices - 1)) {
        tile.template load_keys<bf16>(keys, slice, key);
        for (auto& step : keys) convert_operand<Operand>(step);
      } else {
        tile.template load_keys<Cached>(keys, slice, key);
        const float2 scales = tile.factors_of(slice, key);
        const uint32_t upper = pack_as<f16>(scales.x, scales.x);
        const uint32_t lower = pack_as<f16>(scales.y, scales.y);
        scale(keys, {upper, lower, upper, lower});
      }
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step)
        start(sums, keys[step], query_panels(first_slice), 4 * i + step);
    }
    wgmma_commit();
    const float2 mask = tile.factors_of(kSlices - 1, key);
    finish_products<0>(sums);
    store_scores(sums, shares[warp / kOwnSlices], own_key,
                 [&](float2 sum) { return float2{sum.x + mask.x, sum.y + mask.y}; });
  }

  template <int kRun>
  __device__ void store_weights(int head, int key, const Run<float, kRun>& weights) const {
    std::byte* place =
        shared_.weights + Panels<kHeads>{0}.at(head, key) + key % 8 * sizeof(Operand);
    *reinterpret_cast<Run<Operand, kRun>*>(place) = weights.template as<Operand>();
  }
  __device__ void publish_weights() const {
    fence_async_proxy();
    __syncthreads();
  }

  __device__ void add(const Tile (&tiles)[kRoundTiles], SliceSums<kBlocks>& out) const {
#pragma unroll
    for (int step = 0; step < kPanelCols / 16; ++step) {
      const Tile& tile = tiles[16 * step / kTileKeys];
      const int first = 16 * step % kTileKeys;
      uint32_t values[4][4];
      if (!Tile::kFp8 || has_rotated_slice()) {
        tile.template load_values<bf16>(values, first);
        for (auto& operand : values) convert_operand<Operand>(operand);
      } else {
        tile.template load_values<Cached>(values, first);
        const uint32_t left = tile.value_scales(first);
        const uint32_t right = tile.value_scales(first + 8);
        scale(values, {left, left, right, right});
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) start(out[i], values[i], {shared_address(shared_.weights)}, step);
    }
    wgmma_commit();
    for (auto& sums : out) finish_products<0>(sums);
  }

 private:
  using Operand = LatentOperand<Cached>;

  __device__ Panels<kHeads> query_panels(int first_slice) const {
    return Panels<kHeads>{shared_address(shared_.queries)}.from(0, first_slice * kSliceCols);
  }

  static __device__ void scale(uint32_t (&operands)[4][4], const uint32_t (&scales)[4]) {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      operands[i / 4][i % 4] = multiply_f16(operands[i / 4][i % 4], scales[i % 4]);
  }

  // Starts sums += left * (a step of `right`)^T.
  static __device__ void start(float (&sums)[kBlocks][4], const uint32_t (&left)[4],
                               Panels<kHeads> right, int step) {
#if LOCKSTEP_HOPPER
    wgmma_from_registers<false, Operand>(sums, left, keys_descriptor(right, step), true);
#endif
  }

  Shared& shared_;
};

}  // namespace lockstep::cuda
