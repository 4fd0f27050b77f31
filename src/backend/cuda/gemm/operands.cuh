#pragma once

#include "backend/cuda/rounding.cuh"

// One warp's product of a chunk of weights and 8 rows of input, on any GPU. A lane takes 16 bytes
// from each half of a row of weights and the same columns of the input, which permutes k alike in
// both. The sums are laid out as in mma_16x8x16.
namespace lockstep::cuda {

inline constexpr int kChunkRows = 16;
inline constexpr int kChunkRowBytes = 128;
inline constexpr int kChunkPieces = kChunkRowBytes / 16;
using Chunk = uint4[kChunkRows][kChunkPieces];

// Where a piece lies. Odd rows have their halves swapped, which spreads loads over all banks.
__device__ inline int swizzle(int row, int piece) {
  return piece ^ (row % 2 * 4);
}

__device__ inline int lane_piece(int half) {
  return threadIdx.x % 4 + 4 * half;
}

// A lane's part of a chunk.
struct WeightPieces {
  uint4 upper[2];
  uint4 lower[2];

  __device__ void load(const Chunk& chunk) {
    const int row = threadIdx.x % kWarpSize / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      upper[half] = chunk[row][swizzle(row, lane_piece(half))];
      lower[half] = chunk[row + 8][swizzle(row, lane_piece(half))];
    }
  }
};

// What a lane needs, beside the weights, for one chunk.
struct Bf16Operand {
  static constexpr int kWeightBytes = 2;
  static constexpr int kInputPieces = 1;  // For each piece of weights.
  static constexpr bool kScaled = false;

  uint4 input[2][kInputPieces] = {};

  __device__ void multiply(const WeightPieces& weights, float (&sums)[4]) const {
    const auto& [upper, lower] = weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 a = upper[half];
      const uint4 b = lower[half];
      mma_16x8x16(sums, {a.x, b.x, a.y, b.y}, input[half][0].x, input[half][0].y);
      mma_16x8x16(sums, {a.z, b.z, a.w, b.w}, input[half][0].z, input[half][0].w);
    }
  }
};

struct Fp8Operand {
  static constexpr int kWeightBytes = 1;
  static constexpr int kInputPieces = 2;
  static constexpr bool kScaled = true;

  uint4 input[2][kInputPieces] = {};
  float scales[2] = {};  // Of the upper and the lower row.

  __device__ void multiply(const WeightPieces& weights, float (&sums)[4]) const {
    const auto& [upper, lower] = weights;
    float unscaled[2][4] = {};  // So that the second half need not wait for the first.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto add = [&](uint32_t a, uint32_t b, uint32_t first, uint32_t second) {
        mma_16x8x16(unscaled[half],
                    {widen_fp8<0>(a), widen_fp8<0>(b), widen_fp8<1>(a), widen_fp8<1>(b)}, first,
                    second);
      };
      add(upper[half].x, lower[half].x, input[half][0].x, input[half][0].y);
      add(upper[half].y, lower[half].y, input[half][0].z, input[half][0].w);
      add(upper[half].z, lower[half].z, input[half][1].x, input[half][1].y);
      add(upper[half].w, lower[half].w, input[half][1].z, input[half][1].w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += scales[i / 2] * (unscaled[0][i] + unscaled[1][i]);
  }
};

}  // namespace lockstep::cuda
