#pragma once

#include <cuda_bf16.h>

#include <cstdint>

// Warp-level building blocks that every supported GPU has.
namespace lockstep::cuda {

using bf16 = __nv_bfloat16;

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xffffffffU;

__device__ inline int lane() {
  return threadIdx.x % kWarpSize;
}

// The mask of the aligned run of kLanes, fewer than a warp, that holds this lane.
template <int kLanes>
__device__ unsigned neighbouring_lanes() {
  return ((1U << kLanes) - 1) << lane() / kLanes * kLanes;
}

// Unsigned numbers in the order of the floats, with both zeros as one.
__device__ inline uint32_t ordinal_of(float value) {
  const int bits = __float_as_int(__fadd_rn(value, 0));
  return bits ^ (bits >> 31 | 0x80000000U);
}

__device__ inline float from_ordinal(uint32_t ordinal) {
  return __uint_as_float(ordinal >> 31 ? ordinal & 0x7fffffffU : ~ordinal);
}

// Each reduces over aligned groups of kWidth lanes, and every lane gets its group's result.
template <int kWidth = kWarpSize>
__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int step = kWidth / 2; step > 0; step /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, step);
  }
  return value;
}

template <int kWidth = kWarpSize>
__device__ inline float warp_max(float value) {
#pragma unroll
  for (int step = kWidth / 2; step > 0; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, step));
  }
  return value;
}

// The sum over the lanes up to and including this one.
__device__ inline int warp_running_sum(int value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int before = __shfl_up_sync(kWholeWarp, value, step);
    if (threadIdx.x % kWarpSize >= step) value += before;
  }
  return value;
}

// `low` comes first in memory.
__device__ inline uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float2 unpack_bf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
}

__device__ inline uint4 pack_bf16(const float (&values)[8]) {
  return {pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3]),
          pack_bf16(values[4], values[5]), pack_bf16(values[6], values[7])};
}

__device__ inline void unpack_bf16(uint4 packed, float (&values)[8]) {
  const uint32_t pairs[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack_bf16(pairs[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

// Of two pairs. Ampere has no plain product, so this adds minus zero.
__device__ inline uint32_t multiply_bf16(uint32_t a, uint32_t b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000U));
  return a;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// sums[16, 8] += a[16, 16] * b[8, 16]^T in bfloat16. With g = lane / 4 and c = 2 * (lane % 4), a
// lane holds the pairs of columns that start at:
//   a: (g, c), (g + 8, c), (g, c + 8), (g + 8, c + 8)   b: (g, c), (g, c + 8)
//   sums: (g, c), (g + 8, c)
__device__ inline void mma_16x8x16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                   uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Loads four 8 x 8 matrices. Lane 8i + r gives the shared address of row r of matrix i.
__device__ inline void load_matrices(uint32_t (&fragments)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(row_address)
               : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&fragments)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(row_address)
               : "memory");
}

// Starts copying 16 aligned bytes to shared memory. Unless `valid`, it reads nothing and writes
// zeros.
__device__ inline void copy_async(uint32_t destination, const void* source, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

// The same for one float.
__device__ inline void copy_float_async(uint32_t destination, const float* source,
                                        bool valid = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(source),
               "r"(valid ? 4 : 0)
               : "memory");
}

// How long L2 should keep what a copy reads, as the values that `createpolicy` returns.
enum class L2Hint : uint64_t { kNormal = 0x1000000000000000, kEvictFirst = 0x12f0000000000000 };

// As copy_async(), for data that is not read again: L2 evicts it first.
__device__ inline void copy_async_once(uint32_t destination, const void* source, bool valid) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(destination),
      "l"(source), "r"(valid ? 16 : 0), "l"(static_cast<uint64_t>(L2Hint::kEvictFirst))
      : "memory");
}

__device__ inline void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace lockstep::cuda
