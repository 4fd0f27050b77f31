#pragma once

#include "backend/cuda/attention/vectors.cuh"

// A tile of op::CompressedAttention's vectors in shared memory, as they are cached, and the left
// operands that a warp makes of it, as in mma_16x8x16. Below, g is lane / 4.
namespace lockstep::cuda {

inline constexpr int kTileKeys = 32;
inline constexpr int kKeyThreads = kVectorThreads / kTileKeys;

// Eight consecutive values of a vector, and the pairs of LatentOperands that they give.
template <class Value>
struct Eight;

template <>
struct Eight<bf16> {
  alignas(16) uint32_t words[4];

  __device__ uint32_t pair(int i) const { return words[i]; }
  // Value i of this and of another vector.
  __device__ uint32_t beside(const Eight& other, int i) const {
    return __byte_perm(words[i / 2], other.words[i / 2], i % 2 == 0 ? 0x5410 : 0x7632);
  }
};

template <>
struct Eight<fp8> {
  alignas(8) uint32_t words[2];

  __device__ uint32_t pair(int i) const { return pair_to_f16(words[i / 2], i % 2); }
  __device__ uint32_t beside(const Eight& other, int i) const {
    return pair_to_f16(__byte_perm(words[i / 4], other.words[i / 4], i % 4 < 2 ? 0x5140 : 0x7362),
                       i % 2);
  }
};

template <class CachedValue>
struct VectorTile {
  using Cached = CachedValue;

  static constexpr bool kFp8 = std::is_same_v<Cached, fp8>;
  static constexpr int kUnrotatedBytes = kUnrotatedDim * sizeof(Cached);
  static constexpr int kBytes = kUnrotatedBytes + kRopeDim * sizeof(bf16);

  alignas(16) std::byte rows[kTileKeys][kBytes + 16];
  // For a slice in FP8, its scales. For one in bfloat16, minus infinity where there is no key.
  float factors[kSlices][kTileKeys + 4];  // The paddings spare the banks any conflict.

  // Each kKeyThreads consecutive threads start copying one vector. Without one it becomes zero.
  __device__ void request(const VectorSources& sources, VectorSources::Handle handle) {
    const int key = threadIdx.x / kKeyThreads;
    const int piece = threadIdx.x % kKeyThreads;
    const bool exists = handle != VectorSources::kNone;
    const VectorPlanes& planes = sources[exists ? handle : 0];
    const int64_t row = exists ? VectorSources::row(handle) : 0;
    const uint32_t to = shared_address(rows[key]) + 16 * piece;
    constexpr int kValueBytes = kFp8 ? kUnrotatedBytes : kBytes;
    const auto* from =
        static_cast<const std::byte*>(planes.values) + row * kValueBytes + 16 * piece;
#pragma unroll
    for (int at = 0; at < kValueBytes; at += 16 * kKeyThreads) {
      if (at + 16 * piece < kValueBytes) copy_async(to + at, from + at, exists);
    }
    if (kFp8) copy_async(to + kValueBytes, planes.rotated + row * kRopeDim + 8 * piece, exists);
    static_assert(kKeyThreads == kSlices);
    if (kFp8 && piece < kVectorScales) {
      copy_float_async(shared_address(&factors[piece][key]),
                       planes.scales + row * kVectorScales + piece, exists);
    } else {
      factors[piece][key] = exists ? 0 : -INFINITY;
    }
  }

  // For scores, a lane has this key of every 16 and the next, in place of rows g and g + 8.
  static __device__ int scored_key() { return (lane() & 16) / 2 + (lane() & 4) + (lane() & 8) / 4; }
  // It has eight columns from here on in each half of a slice.
  static __device__ int scored_column(int half) { return half * kSliceCols / 2 + lane() % 4 * 8; }

  // A slice of 16 keys, in four steps along the columns. `key` is the lane's first.
  template <class Value>
  __device__ void load_keys(uint32_t (&steps)[4][4], int slice, int key) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Eight<Value> own = load<Value>(key + i % 2, slice, scored_column(i / 2));
#pragma unroll
      for (int j = 0; j < 4; ++j) steps[i / 2 * 2 + j / 2][j % 2 * 2 + i % 2] = own.pair(j);
    }
  }

  // The warp's slice of the 16 values from `first` on, transposed. In operand i, rows g and g + 8
  // are the slice's column 8 * g + 2 * i and the next.
  template <class Value>
  __device__ void load_values(uint32_t (&operands)[4][4], int first) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = first + 8 * half + lane() % 4 * 2;
      const Eight<Value> even = load<Value>(key, own_slice(), lane() / 4 * 8);
      const Eight<Value> odd = load<Value>(key + 1, own_slice(), lane() / 4 * 8);
#pragma unroll
      for (int col = 0; col < 8; ++col)
        operands[col / 2][2 * half + col % 2] = even.beside(odd, col);
    }
  }

  // Of an even key and the next.
  __device__ float2 factors_of(int slice, int key) const {
    return *reinterpret_cast<const float2*>(&factors[slice][key]);
  }

  // In float16: those of the lane's two values among the eight from `first` on.
  __device__ uint32_t value_scales(int first) const {
    const float2 scales = factors_of(own_slice(), first + lane() % 4 * 2);
    return pack_as<f16>(scales.x, scales.y);
  }

 private:
  template <class Value>
  __device__ Eight<Value> load(int key, int slice, int col) const {
    return *reinterpret_cast<const Eight<Value>*>(
        &rows[key][slice * kSliceCols * sizeof(Cached) + col * sizeof(Value)]);
  }
};

}  // namespace lockstep::cuda
