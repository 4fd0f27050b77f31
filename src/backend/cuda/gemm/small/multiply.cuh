#pragma once

#include "backend/cuda/gemm/operands.cuh"
#include "backend/cuda/gemm/small/small.h"
#include "backend/cuda/gemm/wgmma.cuh"

// One warpgroup's product of a panel of weights and a tile of input, for one step. A stage has two
// tiles of input and then the panels, all with the copy engine's swizzle. The weights pass through
// registers, where FP8 is widened. Sums are laid out as in mma_16x8x16(), for each 8 rows of input.
namespace lockstep::cuda::small {

inline constexpr int kPanelTileBytes = kPanelRows * kTileRowBytes;

// For a value that all lanes have. It hides where that comes from, since the compiler would work it
// out only where it is used: after the wait for the input, and anew in every step.
__device__ inline int settled(int value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

// The same for a lane's own.
__device__ inline int settled_in_lane(int value) {
  return __shfl_sync(kWholeWarp, value, lane());
}

// Which of its warp's weight rows a quad takes as its upper one. The lower one is that ^ 1, so that
// they are stored together. Rows that are loaded together lie in different banks.
__device__ inline int upper_row(int quad) {
  return 0xeb'c9'72'50U >> 4 * quad & 15;
}

// Of a 16-byte piece within a tile.
__device__ inline uint32_t offset_of(int row, int piece) {
  return row * kTileRowBytes + (piece ^ row % 8) * 16;
}

// What takes the offset of a piece in the upper row to that in the lower one, by exclusive or.
inline constexpr uint32_t kToLowerRow = kTileRowBytes + 16;

// Within its panel.
__device__ inline int first_row_of_warp() {
  return threadIdx.x % kWarpgroupSize / kWarpSize * kWarpRows;
}

template <class T>
__device__ T& at_shared(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// With mma.sync, which leaves the other units free to widen meanwhile.
template <int kRows, bool kFp8>
class Multiplier {
 public:
  __device__ explicit Multiplier(int panel_offset)
      : weights_(settled_in_lane(panel_offset + first_row_of_warp() * kTileRowBytes +
                                 offset_of(upper_row(lane() / 4), lane() % 4 * (kFp8 ? 1 : 2)))),
        input_(settled_in_lane(offset_of(lane() / 4, lane() % 4 * 2))) {}

  __device__ void add_step(uint32_t stage, float scale, float (&sums)[kRows / 8][4]) const {
#pragma unroll
    for (int chunk = 0; chunk < (kFp8 ? 1 : 2); ++chunk) {
      WeightPieces weights;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t upper = weights_ ^ half * (kFp8 ? 64 : 16);
        weights.upper[half] = at_shared<uint4>(stage + upper + chunk * kPanelTileBytes);
        weights.lower[half] =
            at_shared<uint4>(stage + (upper ^ kToLowerRow) + chunk * kPanelTileBytes);
      }
#pragma unroll
      for (int band = 0; band < kRows / 8; ++band) {
        const auto input = [&](int tile, int piece) {
          return at_shared<uint4>(stage + (input_ ^ piece * 16) +
                                  (tile * kRows + band * 8) * kTileRowBytes);
        };
        if constexpr (kFp8) {
          Fp8Operand{{{input(0, 0), input(0, 1)}, {input(1, 0), input(1, 1)}}, {scale, scale}}
              .multiply(weights, sums[band]);
        } else {
          float terms[4] = {};  // So that the second chunk need not wait for the first.
          Bf16Operand{{{input(chunk, 0)}, {input(chunk, 1)}}}.multiply(weights, terms);
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[band][i] += terms[i];
        }
      }
    }
  }

 private:
  uint32_t weights_;
  uint32_t input_;
};

// With wgmma, since four warps would be slow to load so much input each.
template <bool kFp8>
class Multiplier<kMostTileRows, kFp8> {
 public:
  __device__ explicit Multiplier(int panel_offset)
      : weights_(settled_in_lane(
            panel_offset + first_row_of_warp() * kTileRowBytes +
            (kFp8 ? offset_of(upper_row(lane() / 4), 0) + lane() % 4 * 2
                  : offset_of(upper_row(lane() % 8) ^ lane() / 8 % 2, lane() / 16)))) {}

  // wgmma cuts off what it adds up, which a float32 result would show. So bfloat16 steps too are
  // added outside it.
  __device__ void add_step(uint32_t stage, float scale, float (&sums)[kMostTileRows / 8][4]) const {
    constexpr int kPerTile = kTileCols / 16;
    uint32_t a[2 * kPerTile][4];
#pragma unroll
    for (int i = 0; i < 2 * kPerTile; ++i) load(a[i], stage + weights_, i);
    float terms[kMostTileRows / 2];
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
#pragma unroll
      for (int i = 4 * kPerTile * tile; i < 4 * kPerTile * (tile + 1); ++i) {
        uint32_t& pair = a[i / 4][i % 4];
        if (kFp8) pair = widen_fp8<0>(pair);
        asm volatile("" : "+r"(pair));
      }
      // Descriptors count 16 bytes.
      const uint64_t input = tile_descriptor(stage) + tile * kMostTileRows * kTileRowBytes / 16;
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kPerTile; ++i) {
        multiply(terms, a[tile * kPerTile + i], input + 2 * i, tile + i > 0);
      }
      wgmma_commit();
    }
    wgmma_wait<0>();
    pin_registers(terms);
#pragma unroll
    for (int i = 0; i < kMostTileRows / 2; ++i) sums[i / 4][i % 4] += scale * terms[i];
  }

 private:
  // The 16 columns from 16 * `index` on, as `a` in mma_16x8x16(), but not yet widened.
  static __device__ void load(uint32_t (&a)[4], uint32_t first, int index) {
    if constexpr (kFp8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t pair = (first ^ i % 2 * kToLowerRow ^ index * 16) + i / 2 * 8;
        asm volatile("ld.shared.u16 %0, [%1];" : "=r"(a[i]) : "r"(pair) : "memory");
      }
    } else {
      load_matrices(a, (first ^ index % 4 * 32) + index / 4 * kPanelTileBytes);
    }
  }

  // sums[64, 64] = a[64, 16] * b[64, 16]^T, plus `sums` if `add`. `b` is a tile descriptor.
  static __device__ void multiply(float (&sums)[kMostTileRows / 2], const uint32_t (&a)[4],
                                  uint64_t b, int add) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %37, 0;"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" LOCKSTEP_SUMS_64
        "}, {%32, %33, %34, %35}, %36, p, 1, 1, 0; }"
        : LOCKSTEP_BIND_16(0), LOCKSTEP_BIND_16(16)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));
  }

  uint32_t weights_;
};

}  // namespace lockstep::cuda::small
