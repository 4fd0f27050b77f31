#pragma once

#include "backend/cuda/attention/plane.cuh"
#include "backend/cuda/attention/work.h"

// The vectors of op::CompressedAttention, each both key and value, and where they are kept.
namespace lockstep::cuda {

// A block has a thread for each pair of a vector's values. So a warp has a slice of the columns
// that share a scale in FP8, or the rotated ones.
inline constexpr int kVectorThreads = kVectorDim / 2;
inline constexpr int kSliceCols = 2 * kWarpSize;
inline constexpr int kSlices = kVectorDim / kSliceCols;
inline constexpr int kUnrotatedDim = kVectorDim - kRopeDim;
inline constexpr int kVectorScales = kUnrotatedDim / kSliceCols;

static_assert(kSliceCols == kRopeDim);

__device__ inline int own_slice() {
  return threadIdx.x / kWarpSize;
}

__device__ inline bool has_rotated_slice() {
  return threadIdx.x >= kUnrotatedDim / 2;
}

// Values that are loaded or stored together.
template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Run {
  T of[kCount];

  template <class Other>
  __device__ Run<Other, kCount> as() const {
    Run<Other, kCount> other;
#pragma unroll
    for (int i = 0; i < kCount; ++i) other.of[i] = of[i];
    return other;
  }
};

// What normalises a vector, from the sums of its slices' squares.
__device__ inline float norm_factor(const float4 (&squares)[kSlices / 4], float epsilon) {
  float sum = 0;
  for (const float4 four : squares) sum += (four.x + four.y) + (four.z + four.w);
  return rsqrtf(sum / kVectorDim + epsilon);
}

// A thread's pair of a vector, as it is cached.
struct CachedPair {
  uint32_t bits;
  float scale = 0;  // Only in FP8.

  // The whole warp calls it.
  __device__ CachedPair(float2 pair, bool fp8_cache) : bits(pack_bf16(pair.x, pair.y)) {
    if (!fp8_cache || has_rotated_slice()) return;
    // Such floats are in the order of their bits.
    const float own = fmaxf(fmaxf(fabsf(pair.x), fabsf(pair.y)), 0);
    const float largest = __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(own)));
    const GroupScale group = GroupScale::of<1>(largest, ScaleFormat::kPowerOfTwo);
    bits = __nv_fp8x2_e4m3(float2{pair.x * group.inverse, pair.y * group.inverse}).__x;
    scale = group.scale;
  }
};

// An op::VectorCache, or scratch memory laid out like one.
struct VectorPlanes {
  void* values = nullptr;
  float* scales = nullptr;  // These two only in FP8.
  bf16* rotated = nullptr;

  static VectorPlanes of(const Context& context, const op::VectorCache& cache) {
    if (!cache.values.valid()) return {};
    const Plane plane = Plane::of(context, cache.values);
    return {plane.data, plane.scales, context.data<bf16>(cache.rotated)};
  }

  __device__ void store(int64_t row, CachedPair pair) const {
    if (scales == nullptr) {
      static_cast<uint32_t*>(values)[row * kVectorThreads + threadIdx.x] = pair.bits;
    } else if (has_rotated_slice()) {
      reinterpret_cast<uint32_t*>(rotated + row * kRopeDim)[lane()] = pair.bits;
    } else {
      static_cast<uint16_t*>(values)[row * (kUnrotatedDim / 2) + threadIdx.x] = pair.bits;
      if (lane() == 0) scales[row * kVectorScales + own_slice()] = pair.scale;
    }
  }
};

// A token's vectors come from three places. A handle names one of those, and a row of it.
struct VectorSources {
  enum Source : int { kRecent, kNew, kEntries, kCount };
  using Handle = uint32_t;
  static constexpr int kSourceBits = 2;
  static constexpr Handle kNone = ~Handle{0};

  VectorPlanes planes[kCount];

  static constexpr Handle handle(Source source, uint32_t row) {
    return row << kSourceBits | source;
  }
  static constexpr int64_t row(Handle handle) { return handle >> kSourceBits; }
  constexpr const VectorPlanes& operator[](Handle handle) const {
    return planes[handle & ((1 << kSourceBits) - 1)];
  }
  constexpr bool is_fp8() const { return planes[kRecent].scales != nullptr; }
};

}  // namespace lockstep::cuda
